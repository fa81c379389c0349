"""A phase's timings, as `compare` takes them from any kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

from gpurun.core.frozen import frozen
from gpurun.model.samples import Mode, by_device_clock

#: Runs cannot be interleaved, so they differ by more than the processes within either do.
GPU_MARGIN, CPU_MARGIN = 0.02, 0.05


@frozen
class CaseTimes:
    case: Mapping[str, Any]
    #: By variant, then by process.
    times: Mapping[str, Sequence[Sequence[float]]]
    copy_us: float | None = None
    bytes: float | None = None


@frozen
class Timed:
    """One phase's samples, whether a benchmark's or a `run` phase's own."""

    cases: Mapping[bytes, CaseTimes]
    #: What has to agree for times to be comparable, and what is only worth a note.
    regime: Mapping[str, str]
    circumstances: Mapping[str, str]
    margin: float
    checked: bool
    functions: Mapping[str, str] = field(default_factory=dict)
    failed: Mapping[str, str] = field(default_factory=dict)
    unfinished: str | None = None
    #: The function that makes its inputs.
    inputs: str | None = None


def margin_between_revisions(own: float, mode: Mode, *, gpu: bool) -> float:
    """A side's processes all have one layout in memory, which moves the host's time by a few percent.

    No interval over those processes can see that, so the margin has to cover it.
    """
    return own if by_device_clock(mode, gpu=gpu) else max(own, CPU_MARGIN)


def counterparts(before: Sequence[str], after: Sequence[str], stated: Mapping[str, str]) -> dict[str, str]:
    """Old name to new. If just one name has gone and one has come, the second has replaced the first."""
    pairs = {name: name for name in before if name in after and name not in stated.values()}
    pairs |= {old: new for old, new in stated.items() if old in before and new in after}
    gone, come = [n for n in before if n not in pairs], [n for n in after if n not in pairs.values()]
    if len(gone) == len(come) == 1 and not stated:
        pairs[gone[0]] = come[0]
    return pairs
