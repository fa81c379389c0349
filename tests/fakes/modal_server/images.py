"""Image builds that really run. This machine's own programs stand in for whatever base is named."""

import asyncio
import hashlib
import json
import re
import shlex
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from aiohttp import web
from grpclib import Status
from modal_proto import api_pb2 as api

from tests.fakes.modal_server import container
from tests.fakes.modal_server.protocol import look_up, new_id, require


class BuildFailure(Exception):
    pass


@dataclass
class Layer:
    id: str
    definition: api.Image
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": container.PATH})
    workdir: str = "/"
    #: As many a base has, one that would swallow a Sandbox's command.
    entrypoint: list = field(default_factory=lambda: ["/bin/false"])
    began: float = field(default_factory=time.time)
    result: api.GenericResult = field(default_factory=api.GenericResult)
    building: asyncio.Task | None = None

    @property
    def log(self):
        return self.root.with_suffix(".log")


class Images:
    def __init__(self, server):
        self._server = server
        self._folder = server.folder / "images"
        self._folder.mkdir()
        self._contents, self._blobs, self._mounts, self._cache = {}, {}, {}, {}
        self.layers = {}

    async def MountBatchedCheckExistence(self, request):
        missing = [digest for digest in request.sha256_hex_hashes if digest not in self._contents]
        return api.MountBatchedCheckExistenceResponse(missing_sha256_hex_hashes=missing)

    async def MountPutFile(self, request):
        if kind := request.WhichOneof("data_oneof"):
            data = request.data if kind == "data" else self._blobs.pop(request.data_blob_id)
            require(hashlib.sha256(data).hexdigest() == request.sha256_hex, "checksum mismatch")
            self._contents[request.sha256_hex] = data
        return api.MountPutFileResponse(exists=request.sha256_hex in self._contents)

    async def BlobCreate(self, request):
        blob = new_id("bl")
        urls = api.UploadUrlList(items=[f"{self._server.http}/blobs/{blob}"])
        return api.BlobCreateResponse(blob_ids=[blob], upload_urls=urls)

    async def put_blob(self, request):
        data = self._blobs[request.match_info["blob"]] = await request.read()
        return web.Response(headers={"ETag": f'"{hashlib.md5(data).hexdigest()}"'})

    async def MountGetOrCreate(self, request):
        require(not request.deployment_name, f"no mount {request.deployment_name}", Status.NOT_FOUND)
        files = sorted((file.filename, file.sha256_hex, file.mode) for file in request.files)
        mount = "mo-" + hashlib.sha256(repr(files).encode()).hexdigest()[:22]
        self._mounts[mount] = files
        return api.MountGetOrCreateResponse(mount_id=mount)

    async def ImageGetOrCreate(self, request):
        look_up(self._server.apps, request.app_id, "App")
        require(request.builder_version == self._server.faults.builder_version, "wrong builder version")
        key = request.image.SerializeToString(deterministic=True)
        layer = self._cache.get(key)
        if layer is None or layer.result.status == api.GenericResult.GENERIC_STATUS_FAILURE:
            image_id = new_id("im")
            layer = Layer(image_id, request.image, self._folder / image_id)
            self._cache[key] = self.layers[image_id] = layer
            layer.building = asyncio.create_task(self._build(layer))
        return api.ImageGetOrCreateResponse(image_id=layer.id, result=layer.result)

    async def ImageJoinStreaming(self, request):
        layer = look_up(self.layers, request.image_id, "Image")
        await asyncio.wait([layer.building], timeout=request.timeout)
        if layer.building.done():
            layer.building.result()
        return [api.ImageJoinStreamingResponse(result=layer.result, eof=bool(layer.result.status))]

    async def ImageBuildChainGet(self, request):
        layer = look_up(self.layers, request.image_id, "Image")
        step = api.ImageBuildStep(image_id=layer.id, builder_app_id="ap-builder", builder_task_id=layer.id)
        step.started_at.FromSeconds(int(layer.began))
        step.finished_at.GetCurrentTime()
        return api.ImageBuildChainGetResponse(build_steps=[step])

    async def AppFetchLogs(self, request):
        layer = look_up(self.layers, request.task_id, "Task")
        lines = layer.log.read_text(errors="replace").splitlines(keepends=True)[-request.limit :]
        items = [
            api.TaskLogs(data=line, timestamp=layer.began, file_descriptor=api.FILE_DESCRIPTOR_STDOUT)
            for line in lines
        ]
        return api.AppFetchLogsResponse(batches=[api.TaskLogsBatch(items=items)])

    async def _build(self, layer):
        layer.log.touch()
        text = re.sub(r"\\\n", " ", "\n".join(layer.definition.dockerfile_commands))
        try:
            for line in map(str.strip, text.split("\n")):
                if line and not line.startswith("#"):
                    verb, _, rest = line.partition(" ")
                    await self._obey(layer, verb.upper(), rest.strip())
        except BuildFailure as failure:
            layer.result = api.GenericResult(
                status=api.GenericResult.GENERIC_STATUS_FAILURE, exception=str(failure)
            )
        else:
            layer.result = api.GenericResult(status=api.GenericResult.GENERIC_STATUS_SUCCESS)

    async def _obey(self, layer, verb, rest):
        if verb == "FROM":
            self._start_from(layer, rest)
        elif verb == "RUN" and not rest.startswith("--"):
            running = await container.Container.start(
                layer.root, ["/bin/sh", "-c", rest], layer.env, layer.log, workdir=layer.workdir
            )
            self._server.containers.add(running)
            if code := (await running.ended)["code"]:
                raise BuildFailure(f"task exited with failure, status = exit status: {code}")
        elif verb == "ENV":
            if re.search(r"\$\{\w+:", rest):
                raise BuildFailure("default values in interpolations are not supported")
            layer.env = {**layer.env, **dict(word.split("=", 1) for word in _words(rest, layer.env))}
        elif verb == "COPY":
            self._copy(layer, *shlex.split(rest))
        elif verb == "WORKDIR":
            layer.workdir = str(PurePosixPath(layer.workdir, rest))
            (layer.root / layer.workdir.lstrip("/")).mkdir(parents=True, exist_ok=True)
        elif verb == "ENTRYPOINT":
            layer.entrypoint = json.loads(rest)
        elif verb not in ("USER", "CMD"):
            raise BuildFailure(f"the builder does not implement {verb} {rest}")

    def _start_from(self, layer, name):
        bases = {base.docker_tag: self.layers[base.image_id] for base in layer.definition.base_images}
        if base := bases.get(name):
            shutil.copytree(base.root, layer.root, symlinks=True)
            layer.env, layer.workdir, layer.entrypoint = base.env, base.workdir, base.entrypoint
        elif "no-such" in name:
            raise BuildFailure(f"could not pull {name}: manifest unknown")
        else:
            container.new_root(layer.root)

    def _copy(self, layer, *words):
        *sources, target = words
        files = self._mounts.get(layer.definition.context_mount_id, [])
        for source in sources:
            top = PurePosixPath("/", source)
            matches = [file for file in files if PurePosixPath(file[0]).is_relative_to(top)]
            if not matches:
                raise BuildFailure(f"COPY: {source} is not in the build context")
            for name, digest, mode in matches:
                inner = PurePosixPath(name).relative_to(top)
                place = PurePosixPath(
                    layer.workdir, target, top.name if str(top) == name and target[-1] in "/." else inner
                )
                path = layer.root / place.relative_to("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._contents[digest])
                path.chmod(mode or 0o644)


def _words(text, env):
    """Split an ENV line, with variables expanded outside single quotes."""
    pattern = r"""'[^']*'|"'"|\\.|\$\{?(\w+)\}?"""
    return shlex.split(re.sub(pattern, lambda match: env.get(match[1], "") if match[1] else match[0], text))
