"""Cloud Storage: objects that are created once, checksummed, and streamed both ways."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from gpurun.backends.gcp.api import Api, Json, Refusal
from gpurun.core.digests import read_chunks
from gpurun.core.errors import TransientError, UnavailableError, UsageError

T = TypeVar("T")
R = TypeVar("R")

#: A multiple of 256 KiB. The library holds a chunk in memory, and its own default is 100 MiB.
CHUNK = 8 << 20
_THREADS = 8
_BINARY = "application/octet-stream"


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = _THREADS) -> Iterator[R]:
    """Results in order, with few enough ahead of the reader to bound the memory that they take."""
    from concurrent.futures import ThreadPoolExecutor

    rest = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(work, item) for item in islice(rest, threads)]
        while running:
            yield running.pop(0).result()
            running += [pool.submit(work, item) for item in islice(rest, 1)]


class Bucket:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self.name = api, name

    def check(self, prefix: str) -> None:
        if self._api.find("storage.objects.list", bucket=self.name, prefix=prefix, maxResults=1) is None:
            raise UnavailableError(
                f"there is no bucket gs://{self.name}",
                remedy=f"Run `gcloud storage buckets create gs://{self.name}`, or correct `bucket`.",
            )

    def objects(self, prefix: str, start: str | None = None) -> list[Json]:
        return self._api.items(
            "storage.objects.list", "items", bucket=self.name, prefix=prefix, startOffset=start
        )

    def folders(self, prefix: str) -> list[str]:
        pages = self._api.pages("storage.objects.list", bucket=self.name, prefix=prefix, delimiter="/")
        return [folder[len(prefix) : -1] for page in pages for folder in page.get("prefixes", ())]

    def describe(self, name: str) -> Json | None:
        return self._api.find("storage.objects.get", bucket=self.name, object=name)

    def put(self, name: str, data: bytes, metadata: Mapping[str, str] | None = None) -> None:
        """Create a small object. One that exists stays as it is."""
        from googleapiclient.http import MediaInMemoryUpload

        body = {"name": name, "md5Hash": _md5([data]), "metadata": metadata or {}}
        self._insert(body, MediaInMemoryUpload(data, mimetype=_BINARY), lambda: None)

    def upload(self, name: str, path: Path, sha256: str | None, interrupt: Callable[[], None]) -> None:
        """Create an object from a file, which is refused unless all of it has the given digest."""
        changed = UsageError(f"{path} changed while it was being uploaded", remedy="Apply the spec again.")
        digest = hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for chunk in read_chunks(path):
                interrupt()
                digest.update(chunk)
                yield chunk

        try:
            size, md5 = path.stat().st_size, _md5(hashed())
            if sha256 not in (None, digest.hexdigest()):
                raise changed
            with open(path, "rb") as file:
                # The server compares what arrives with the MD5 of the bytes that were just checked.
                self._insert({"name": name, "md5Hash": md5}, _media(file.fileno(), size, changed), interrupt)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except Refusal as refusal:
            if refusal.status != 400 or "MD5" not in refusal.said:
                raise
            if _md5(read_chunks(path)) != md5:
                raise changed from None
            raise TransientError(f"the upload of {path} was damaged on its way") from None

    def read(self, item: Json, offset: int = 0) -> Iterator[bytes]:
        """Stream an object that a listing, or `describe`, gave."""
        for start in range(offset, int(item["size"]), CHUNK):
            yield self._range(item, start, min(start + CHUNK, int(item["size"])))

    def delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            self._api.find("storage.objects.delete", bucket=self.name, object=name)

        list(in_parallel(delete, names))

    def delete_under(self, prefix: str) -> None:
        self.delete(item["name"] for item in self.objects(prefix))

    def _range(self, item: Json, start: int, end: int) -> bytes:
        request = self._api.request(
            "storage.objects.get_media", bucket=self.name, object=item["name"], generation=item["generation"]
        )
        request.headers["range"] = f"bytes={start}-{end - 1}"

        def attempt(http: Any) -> bytes:
            data: bytes = request.execute(http=http)
            whole = end - start == int(item["size"]) and "md5Hash" in item
            if len(data) != end - start or (whole and _md5([data]) != item["md5Hash"]):
                raise ConnectionError(f"the download of {item['name']} was damaged")
            return data

        try:
            return self._api.retrying("storage", attempt)
        except Refusal as refusal:
            if refusal.status == 404:
                raise FileNotFoundError(item["name"]) from None
            raise

    def _insert(self, body: Json, media: Any, interrupt: Callable[[], None]) -> None:
        request = self._api.request(
            "storage.objects.insert", bucket=self.name, body=body, media_body=media, ifGenerationMatch=0
        )
        try:
            if not media.resumable():
                self._api.retrying("storage", lambda http: request.execute(http=http))
                return
            # After an error the library first asks the server how much it has.
            while self._api.retrying("storage", lambda http: request.next_chunk(http=http))[1] is None:
                interrupt()
        except Refusal as refusal:
            if refusal.status == 410:
                raise TransientError(f"the upload of {body['name']} has expired") from None
            if refusal.status != 412:
                raise


def _md5(chunks: Iterable[bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return base64.b64encode(digest.digest()).decode()


def _media(descriptor: int, size: int, shrunk: Exception) -> Any:
    from googleapiclient.http import MediaUpload

    class Chunks(MediaUpload):  # type: ignore[misc]
        """Gives bytes and not a stream, which httplib2 would resend from wherever it had got to."""

        def chunksize(self) -> int:
            return CHUNK

        def size(self) -> int:
            return size

        def resumable(self) -> bool:
            # Small files go in one request. The library builds those slowly, as an e-mail.
            return size > 256 << 10

        def getbytes(self, begin: int, length: int) -> bytes:
            data = os.pread(descriptor, min(length, size - begin), begin)
            if len(data) < min(length, size - begin):
                raise shrunk
            return data

    return Chunks()
