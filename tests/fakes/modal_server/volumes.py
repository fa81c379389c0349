"""Version 2 Volumes. A client sees what is committed; a Sandbox sees the Volume as it was at its start."""

import base64
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from google.protobuf.empty_pb2 import Empty
from grpclib import Status
from modal_proto import api_pb2 as api

from gpurun.core.files import remove_tree
from tests.fakes.modal_server.protocol import CREATE_IF_MISSING, look_up, new_id, require

BLOCK = 8 << 20


@dataclass
class Volume:
    id: str
    name: str
    version: int
    folder: Path

    def at(self, path):
        parts = [part for part in path.split("/") if part]
        require(not {".", ".."} & set(parts) and "\0" not in path, f"invalid path {path!r}")
        require(all(len(part.encode()) <= 255 for part in parts), "file name too long")
        return self.folder.joinpath(*parts)


def _scan(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = Path(parent, name)
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue
            is_folder = name in folders and not path.is_symlink()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode)
            found[path.relative_to(folder)] = "folder" if is_folder else stamp
    return found


def _open_for_writing(folder):
    """The inodes under `folder` that some process is writing to."""
    device, inodes = folder.stat().st_dev, set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            for link in (process / "fd").iterdir():
                if os.readlink(link).startswith("/__modal/volumes/") and link.lstat().st_mode & 0o200:
                    status = link.stat()
                    inodes |= {status.st_ino} if status.st_dev == device else set()
        except OSError:
            continue
    return inodes


class Mount:
    """A Sandbox's private copy. No lock or link reaches another Sandbox, and the last commit wins."""

    def __init__(self, shared, private):
        self._shared, self.private = shared, private
        shared.mkdir(parents=True, exist_ok=True)
        shutil.copytree(shared, private, symlinks=True)
        self._committed = _scan(private)

    def commit(self, *, open_files=True):
        # A commit is a snapshot, so go round until nothing has changed meanwhile.
        for _ in range(5):
            state = _scan(self.private)
            if not open_files and state != self._committed:
                busy = _open_for_writing(self.private)
                for path in [path for path, stamp in state.items() if stamp[0] in busy]:
                    del state[path]
                    state.update({path: self._committed[path]} if path in self._committed else {})
            if state == self._committed:
                return
            for path in self._committed.keys() - state.keys():
                remove_tree(self._shared / path)
            for path, stamp in sorted(state.items()):
                if stamp != self._committed.get(path) and not self._publish(path, stamp):
                    del state[path]
            self._committed = state

    def _publish(self, path, stamp):
        target = self._shared / path
        if stamp == "folder":
            target.mkdir(parents=True, exist_ok=True)
            return True
        remove_tree(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(self.private / path, target, follow_symlinks=False)
        except OSError:
            return False
        return True


class Volumes:
    def __init__(self, server):
        self._server = server
        self._folder = server.folder / "volumes"
        self._blocks = server.folder / "blocks"
        self._blocks.mkdir(parents=True)
        self._downloads = {}
        self.by_id, self.by_name = {}, {}
        #: The path of every file that a client has written.
        self.written = []
        self.downloaded_bytes = 0

    def create(self, name, version, environment="main"):
        volume_id = new_id("vo")
        volume = Volume(volume_id, name, version, self._folder / volume_id)
        volume.folder.mkdir(parents=True)
        self.by_id[volume_id] = self.by_name[environment, name] = volume

    def _volume(self, request):
        volume = look_up(self.by_id, request.volume_id, "Volume")
        require(
            volume.version == api.VOLUME_FS_VERSION_V2, "not a version 2 Volume", Status.FAILED_PRECONDITION
        )
        return volume

    async def VolumeGetOrCreate(self, request):
        key = (self._server.environment(request.environment_name), request.deployment_name)
        if key not in self.by_name and request.object_creation_type == CREATE_IF_MISSING:
            self.create(key[1], request.version or api.VOLUME_FS_VERSION_V1, key[0])
        volume = look_up(self.by_name, key, "Volume")
        metadata = api.VolumeMetadata(version=volume.version, name=volume.name)
        return api.VolumeGetOrCreateResponse(volume_id=volume.id, version=volume.version, metadata=metadata)

    async def VolumePutFiles2(self, request):
        volume, response = self._volume(request), api.VolumePutFiles2Response()
        for file_index, file in enumerate(request.files):
            require(len(file.blocks) == -(-file.size // BLOCK), "the blocks do not add up to the size")
            exists = request.disallow_overwrite_existing_files and volume.at(file.path).exists()
            require(not exists, f"{file.path}: already exists", Status.ALREADY_EXISTS)
            for index, block in enumerate(file.blocks):
                if not (self._blocks / (digest := block.contents_sha256.hex())).exists():
                    url = f"{self._server.http}/blocks/{digest}"
                    response.missing_blocks.add(file_index=file_index, block_index=index, put_url=url)
        for file in () if response.missing_blocks else request.files:
            target = volume.at(file.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as out:
                for index, block in enumerate(file.blocks):
                    out.seek(index * BLOCK)
                    out.write((self._blocks / block.contents_sha256.hex()).read_bytes())
                out.truncate(file.size)
            target.chmod(file.mode or 0o644)
            self.written.append(file.path)
        return response

    async def put_block(self, request):
        data = await request.read()
        if hashlib.sha256(data).hexdigest() != request.match_info["digest"]:
            raise web.HTTPBadRequest(text="the block does not match its digest")
        (self._blocks / request.match_info["digest"]).write_bytes(data)
        return web.Response(body=b"stored")

    async def VolumeGetFile2(self, request):
        path = self._volume(request).at(request.path)
        require(path.exists(), f"No such file or directory: {request.path}", Status.NOT_FOUND)
        require(path.is_file() and not path.is_symlink(), f"{request.path} is not a regular file")
        require(
            not request.start and not request.len, "this server has no ranged reads", Status.UNIMPLEMENTED
        )
        data, damage = path.read_bytes(), self._server.faults.damage
        for ending, times in damage.items():
            if times and data and request.path.endswith(ending):
                damage[ending] -= 1
                data = bytes([data[0] ^ 1]) + data[1:]
        response = api.VolumeGetFile2Response(size=len(data), len=len(data))
        for start in range(0, len(data), BLOCK):
            self._downloads[key := new_id("get")] = data[start : start + BLOCK].rstrip(b"\0")
            response.get_urls.append(f"{self._server.http}/downloads/{key}")
        return response

    async def get_block(self, request):
        data = self._downloads.pop(request.match_info["key"])
        self.downloaded_bytes += len(data)
        # The digest is of what is sent, so damage gets past the SDK and only gpurun's own check is left.
        digest = base64.b64encode(hashlib.sha256(data).digest()).decode()
        return web.Response(body=data, headers={"Repr-Digest": f"sha-256=:{digest}:"})

    async def VolumeListFiles2(self, request):
        volume = self._volume(request)
        top = volume.at(request.path)
        require(top.exists(), f"No such file or directory: {request.path}", Status.NOT_FOUND)
        paths = [top] if top.is_file() else list(top.rglob("*") if request.recursive else top.iterdir())
        entries = [
            api.FileEntry(
                path=path.relative_to(volume.folder).as_posix(),
                type=api.FileEntry.DIRECTORY if path.is_dir() else api.FileEntry.FILE,
                size=path.lstat().st_size,
                mtime=int(path.lstat().st_mtime),
            )
            for path in paths
        ]
        return [
            api.VolumeListFiles2Response(entries=entries[at : at + 3]) for at in range(0, len(entries), 3)
        ]

    async def VolumeRemoveFile2(self, request):
        volume = self._volume(request)
        path = volume.at(request.path)
        require(path.exists(), "No such file or directory.")
        require(path != volume.folder and (request.recursive or not path.is_dir()), "Is a directory")
        remove_tree(path)
        return Empty()
