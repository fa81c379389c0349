"""Writing files so that a crash leaves the old contents or the new, and locking them."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gpurun.core.errors import EvidenceError


class DigestMismatch(EvidenceError):
    """Bytes arrived that are not the ones promised."""


def _partial(path: Path) -> Path:
    return path.with_name(f".partial-{os.urandom(8).hex()}")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only if the block ends well."""
    partial = _partial(path)
    try:
        try:
            file = open(partial, "wb")  # noqa: SIM115
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = open(partial, "wb")  # noqa: SIM115
        with file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def write_atomic(path: Path, data: bytes, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)


def write_verified(path: Path, chunks: Iterable[bytes], sha256: str, *, mode: int = 0o644) -> None:
    """Stream `chunks` to `path`, which appears only if they have the given digest."""
    digest = hashlib.sha256()
    with replacing(path) as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        if digest.hexdigest() != sha256:
            raise DigestMismatch(f"{path.name} does not match its recorded SHA-256")
        os.fchmod(file.fileno(), mode)


def append_line(path: Path, line: bytes, *, durable: bool = False) -> None:
    """Append one whole line. The caller is the only writer, or holds a lock.

    A crash or a full disk can leave half a line at the end; it is dropped first.
    """
    with open(path, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        rest = memoryview(line)
        while rest:
            rest = rest[file.write(rest) :]
        if durable:
            os.fsync(file.fileno())


def whole_lines(path: Path) -> list[bytes]:
    """The finished lines of a file that may be missing, or in the middle of an append."""
    try:
        return path.read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock that the operating system frees when the process ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def is_locked(path: Path) -> bool:
    """Whether some process holds an exclusive lock on the file."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def remove_tree(path: Path) -> None:
    """Remove a folder, read-only parts included. A missing one is fine."""
    shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    path.chmod(0o700)
    for parent, folders, _ in os.walk(path):
        for folder in folders:
            if not os.path.islink(inner := os.path.join(parent, folder)):
                os.chmod(inner, 0o700)
    shutil.rmtree(path)


def inside(root: Path, relative: str) -> Path:
    """`root/relative`, for a path that came from a file or a machine that we do not control."""
    if "\0" in relative or any(part in ("", ".", "..") for part in relative.split("/")):
        raise EvidenceError(f"the path {relative!r} does not stay inside its folder")
    return root / relative


class Ballast:
    """Disk space held in reserve, so that the end of a run can be recorded when all the rest is full."""

    SIZE = 1 << 20

    def __init__(self, path: Path) -> None:
        self._path = path
        with suppress(OSError), open(path, "wb") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, self.SIZE)
            else:
                file.write(bytes(self.SIZE))

    def release(self) -> None:
        self._path.unlink(missing_ok=True)

    def ensure(self, write: Callable[[], None]) -> None:
        """Call `write`, and once more with the reserve given up if there was no room."""
        try:
            write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.release()
            write()


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` another name for `source`, or a copy where that cannot be."""
    with suppress(OSError):
        os.link(source, target)
        return
    if os.path.lexists(target) and target.samefile(source):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, partial := _partial(target))
    except FileNotFoundError:
        raise
    except OSError:
        with open(source, "rb") as original, replacing(target) as file:
            shutil.copyfileobj(original, file)
            os.fchmod(file.fileno(), os.fstat(original.fileno()).st_mode)
    else:
        os.replace(partial, target)
        # Renaming does nothing if another process has just made the same link.
        partial.unlink(missing_ok=True)
