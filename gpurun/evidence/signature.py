"""SSH signatures over a bag's tag manifest, made and checked by `ssh-keygen`."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gpurun.core.digests import digest_bytes
from gpurun.core.errors import EvidenceError, UnavailableError, UsageError
from gpurun.core.files import replacing
from gpurun.core.frozen import frozen
from gpurun.evidence.bag import SIGNATURE, TAG_MANIFEST, Bag
from gpurun.evidence.tarball import Member, read_tarball, write_tarball

NAMESPACE = "gpurun-evidence"


@frozen
class Signer:
    fingerprint: str
    #: The name that the list of trusted signers gives the key. None: no list was asked.
    principal: str | None = None


def _keygen(
    operation: str, *arguments: str | Path, message: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    program = shutil.which("ssh-keygen")
    if program is None:
        raise UnavailableError("signatures need ssh-keygen", remedy="Install OpenSSH 8.2 or later.")
    return subprocess.run([program, "-Y", operation, *arguments], input=message, capture_output=True)


def _complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(result.stderr.decode(errors="replace").split())[-300:]


def check_signature(bag: Bag, scratch: Path, signers: Path | None) -> Signer:
    """Who signed. EvidenceError if the signature does not fit, or if `signers` does not trust it."""
    path, message = scratch / SIGNATURE, bag.tags[TAG_MANIFEST]
    path.write_bytes(bag.tags[SIGNATURE])
    result = _keygen("check-novalidate", "-n", NAMESPACE, "-s", path, message=message)
    key = re.search(rb"SHA256:\S+", result.stdout)
    if result.returncode or key is None:
        raise EvidenceError(f"does not sign this {TAG_MANIFEST}")
    fingerprint = key[0].decode()
    if signers is None:
        return Signer(fingerprint)
    result = _keygen("find-principals", "-f", signers, "-s", path)
    for principal in result.stdout.decode(errors="replace").splitlines() if not result.returncode else ():
        result = _keygen(
            "verify", "-f", signers, "-I", principal, "-n", NAMESPACE, "-s", path, message=message
        )
        if not result.returncode:
            return Signer(fingerprint, principal)
    raise EvidenceError(
        f"was made by the key {fingerprint}, which {signers} does not allow ({_complaint(result)})"
    )


def add_signature(archive: Path, identity: str, key: Path) -> None:
    """Sign the archive in place, if it is still the one of that identity. An earlier signature goes."""

    def members(old: Iterator[Member]) -> Iterator[Member]:
        for member in old:
            path = member.name.partition("/")[2]
            if path == TAG_MANIFEST:
                message = b"".join(member.chunks)
                if digest_bytes(message) != identity:
                    raise EvidenceError(f"{archive} changed while it was being signed")
                result = _keygen("sign", "-f", key, "-n", NAMESPACE, message=message)
                if result.returncode:
                    raise UsageError(f"cannot sign with {key}: {_complaint(result)}")
                yield Member(member.name, len(message), False, [message])
                yield Member(f"{member.name}.sig", len(result.stdout), False, [result.stdout])
            elif path != SIGNATURE:
                yield member

    with open(archive, "rb") as source, replacing(archive.resolve(), durable=True) as target:
        shutil.copymode(archive, target.name)
        write_tarball(target, members(read_tarball(source)))
