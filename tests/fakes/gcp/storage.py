"""Cloud Storage's JSON API, with its preconditions, checksums, pages and limit on writes to a name."""

import base64
import hashlib
import itertools
import json
import re
import time
from dataclasses import dataclass, field

from tests.fakes.gcp.discovery import Refused, found, method, page, require, serves, stamp

BUCKET = "test-bucket"
_QUANTUM = 256 << 10


@dataclass
class Raw:
    status: int
    data: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Stored:
    resource: dict
    data: bytes


class Storage:
    def __init__(self, cloud):
        self._cloud = cloud
        self.objects = {}
        #: Every name that was written, in order.
        self.writes = []
        #: Contents whose next download is damaged, and whether the next upload is.
        self.to_damage, self.damage_upload = [], False
        self.page_size = 20
        self._sessions, self._generations = {}, itertools.count(1700000000000000)

    def tick(self):
        pass

    def leftovers(self):
        return []

    def names(self, part=""):
        with self._cloud.lock:
            return sorted(name for name in self.objects if part in name)

    def write(self, name, data, metadata=None):
        resource = {
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
            "generation": str(next(self._generations)),
            "md5Hash": _md5(data),
            "timeCreated": stamp(time.time()),
            "metadata": metadata or None,
        }
        self.objects[name] = Stored(resource, data)
        self.writes.append(name)
        return resource

    def _bucket(self, call):
        if call.path["bucket"] != BUCKET:
            raise Refused(404, "The specified bucket does not exist.", "notFound")

    @serves("storage.objects.list")
    def list(self, call):
        self._bucket(call)
        prefix, start = call.query.get("prefix", ""), call.query.get("startOffset", "")
        names = sorted(name for name in self.objects if name.startswith(prefix) and name >= start)
        if call.query.get("delimiter") == "/":
            folders = {
                prefix + head + "/"
                for name in names
                for head, rest, _ in [name[len(prefix) :].partition("/")]
                if rest
            }
            return page(sorted(folders), call, "prefixes", 2)
        # The token is a name, so that a page misses nothing when objects before it come or go.
        names = [name for name in names if name >= call.query.get("pageToken", "")]
        size = min(self.page_size, int(call.query.get("maxResults", 1000)))
        items = [self.objects[name].resource for name in names[:size]]
        return {"items": items or None, "nextPageToken": names[size] if len(names) > size else None}

    @serves("storage.objects.get")
    def get(self, call):
        self._bucket(call)
        stored = found(self.objects, call.path["object"])
        found({stored.resource["generation"]: 1}, call.query.get("generation", stored.resource["generation"]))
        if call.query.get("alt") != "media":
            return stored.resource
        data = stored.data
        if call.who == "client" and data in self.to_damage:
            self.to_damage.remove(data)
            data = bytes([data[0] ^ 1]) + data[1:]
        if "Range" not in call.headers:
            return Raw(200, data)
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", call.headers["Range"]).groups())
        if first >= len(data):
            raise Refused(416, "Request range not satisfiable", "requestedRangeNotSatisfiable")
        part = data[first : last + 1]
        return Raw(206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"})

    @serves("storage.objects.delete")
    def delete(self, call):
        self._bucket(call)
        found(self.objects, call.path["object"])
        del self.objects[call.path["object"]]
        return Raw(204)

    @serves("storage.objects.insert")
    def insert(self, call):
        self._bucket(call)
        # Overwrites are limited to one a second, and are not safe to repeat.
        require(call.query.get("ifGenerationMatch") == "0", "a write has to create its object")
        if call.query["uploadType"] == "multipart":
            return self._create(*_parts(call))
        require(call.query["uploadType"] == "resumable", "an upload has to carry its checksum")
        resource, session = json.loads(call.data), str(next(self._generations))
        self._admit(resource)
        self._sessions[session] = {"resource": resource, "data": bytearray(), "result": None}
        address = f"{self._cloud.url}storage/upload/storage/v1/b/{BUCKET}/o?upload_id={session}"
        return Raw(200, b"", {"Location": address})

    def chunk(self, call):
        session = found(self._sessions, call.query["upload_id"])
        if session["result"]:
            return session["result"]
        span, total = re.fullmatch(r"bytes (\*|\d+-\d+)/(\d+)", call.headers["Content-Range"]).groups()
        data = session["data"]
        if span != "*":
            first, last = map(int, span.split("-"))
            require(first <= len(data) and last - first + 1 == len(call.data), "a chunk is out of place")
            require(
                last + 1 == int(total) or len(call.data) % _QUANTUM == 0, "chunks are multiples of 256 KiB"
            )
            data += call.data[len(data) - first :]
        if len(data) < int(total):
            return Raw(308, b"", {"Range": f"bytes=0-{len(data) - 1}"} if data else {})
        session["result"] = self._create(session["resource"], bytes(data))
        session["data"] = None
        return session["result"]

    def _admit(self, resource):
        method("storage.objects.insert").check_request(resource)
        name = resource["name"]
        require(len(name.encode()) <= 1024 and not re.search(r"[\r\n]", name), f"bad object name {name!r}")
        require("md5Hash" in resource, "an upload has to carry its checksum")
        require(
            len(json.dumps(resource.get("metadata"), ensure_ascii=False).encode()) <= 8192,
            "too much metadata",
        )
        if name in self.objects:
            raise Refused(
                412, "At least one of the pre-conditions you specified did not hold.", "conditionNotMet"
            )

    def _create(self, resource, data):
        self._admit(resource)
        if self.damage_upload and data:
            self.damage_upload, data = False, data[:-1] + bytes([data[-1] ^ 1])
        if resource["md5Hash"] != _md5(data):
            said = f"Provided MD5 hash {resource['md5Hash']} doesn't match calculated MD5 hash {_md5(data)}."
            raise Refused(400, said, "invalid")
        return self.write(resource["name"], data, resource.get("metadata"))


def _md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _parts(call):
    boundary = re.search(r'boundary="?([^";]+)', call.headers["Content-Type"])[1].encode()
    # The client library ends its lines with a bare LF, and Google takes either.
    newline = b"\r\n" if call.data.startswith(b"--" + boundary + b"\r\n") else b"\n"
    _, described, content, _ = (newline + call.data).split(newline + b"--" + boundary)
    return json.loads(described.partition(newline * 2)[2]), content.partition(newline * 2)[2]
