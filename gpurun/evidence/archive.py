"""A run's archive: a bag whose top folder is the run's id and whose `data/` is the run's folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from gpurun.core.digests import FileEntry
from gpurun.core.errors import EvidenceError
from gpurun.core.files import inside, remove_tree
from gpurun.core.records import encode
from gpurun.evidence.bag import describe_faults, read_bag, write_bag
from gpurun.evidence.packing import Packing, read_packing
from gpurun.evidence.provenance import statement
from gpurun.evidence.run import Run


def write_archive(file: BinaryIO, run: Run, packing: Packing, files: Iterable[FileEntry]) -> None:
    payload = [
        (replace(entry, path=packing.renamed.get(entry.path, entry.path)), inside(run.dir, entry.path))
        for entry in files
    ]
    provenance = statement(run, {entry.path: entry for entry, _ in payload})
    write_bag(file, run.run_id, payload, encode(provenance))


def unpack(archive: Path, dest: Path) -> Path:
    """Make the run's folder again, as `dest/data`, which must not exist yet.

    Every byte is checked against the manifests, and nothing stays behind if one is wrong. The claims
    are not checked: `gpurun.verify` does that.
    """
    folder = dest / "data"
    folder.mkdir(parents=True)
    try:
        bag = read_bag(archive, folder, lambda path, size: size)
        if bag.faults:
            raise EvidenceError(f"{archive} is not a sound archive:\n{describe_faults(bag.faults)}")
        _restore(folder, read_packing(folder))
    except BaseException:
        remove_tree(folder)
        raise
    return folder


def _restore(folder: Path, packing: Packing) -> None:
    for path in packing.executable:
        if (stored := inside(folder, packing.renamed.get(path, path))).is_file():
            stored.chmod(0o755)
    for path, name in packing.renamed.items():
        target, stored = inside(folder, path), inside(folder, name)
        try:
            if os.path.lexists(target):
                raise FileExistsError(0, "another file has that name here")
            target.parent.mkdir(parents=True, exist_ok=True)
            stored.rename(target)
        except (OSError, UnicodeError) as error:
            # An output is still of use under its other name. A snapshot with a file missing is not.
            if not path.startswith("phases/"):
                cause = getattr(error, "strerror", error)
                raise EvidenceError(f"cannot give {name} its real name, {path!r}: {cause}") from None
