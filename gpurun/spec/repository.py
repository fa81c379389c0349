"""The repository around a spec: the limit of what reading that spec may touch."""

from __future__ import annotations

import os
from pathlib import Path

from gpurun.core.errors import UnavailableError, UsageError


class Repository:
    """A working tree. Outside any git repository `root` is None, and there is no limit."""

    def __init__(self, root: Path | None) -> None:
        self.root = root

    @staticmethod
    def around(path: Path) -> Repository:
        return Repository(
            next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)
        )

    def holds(self, path: Path) -> bool:
        """For a path with no links in it."""
        if self.root is None:
            return True
        return path.is_relative_to(self.root) and ".git" not in path.relative_to(self.root).parts

    def label(self, path: Path) -> str:
        relative = os.path.relpath(path)
        return str(path) if relative.startswith("../../") else relative

    def fetch(self, path: Path) -> None:
        """Make sure that the file or folder is on disk, if the repository has it. A working tree's are."""

    def ignored(self, folder: Path) -> frozenset[str] | None:
        """The paths below `folder` that git ignores, folders with a final `/`. None: git cannot say."""
        if self.root is None:
            return None
        try:
            listing = git(
                folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
            )
        except (UsageError, UnavailableError):
            return None
        paths = frozenset(map(os.fsdecode, listing.split(b"\0")))
        # A project inside an ignored folder is not that repository's business.
        return None if "./" in paths else paths


def git_command(folder: Path, *arguments: str) -> list[str]:
    # A repository's own config could name a file-system monitor, which is a program.
    return ["git", "-c", "core.fsmonitor=false", "--no-optional-locks", "-C", str(folder), *arguments]


def git(folder: Path, *arguments: str) -> bytes:
    import subprocess

    try:
        done = subprocess.run(git_command(folder, *arguments), capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise UnavailableError("git is not on PATH", remedy="Install git.") from None
    if done.returncode:
        raise UsageError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
