"""Timing sandboxed functions against each other, on inputs that none of them has seen.

Each cell times itself with the usual timer. Beside that, the trusted process times batches of calls with its
own clock, and checks calls that it picks in secret. `analysis.witness` holds the one against the other.
"""

from __future__ import annotations

import gc
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch

from gpurun.analysis.stats import median, quantile
from gpurun.core.errors import GpurunError
from gpurun.measure.sandbox.parcels import Parcel, Windows
from gpurun.measure.sandbox.questions import Question
from gpurun.measure.sandbox.remote import Remote, Span
from gpurun.measure.torch.rejection import Rejected
from gpurun.measure.torch.timers import escaped
from gpurun.model.kinds.oracle import Variant
from gpurun.model.samples import Check, Device, Mode, Series, Witness, by_device_clock

#: A span should last this many microseconds, within these limits on its calls and on their bytes.
_SPAN_US, _LONGEST_SPAN_US = {"cpu": 3e3, "cuda": 8e3}, 1e5
_MOST_CALLS = {"cpu": 32, "cuda": 96}
_MOST_BYTES = {"cpu": 64 << 20, "cuda": 4 << 30}
#: The calls of a span that are checked. To skip a tenth of them goes unnoticed in five spans 4 times in 100.
_CHECKED = 6
#: Spans for each side: at least, and as long as there is time. A CPU's are noisier.
_FEWEST_SPANS, _SPANS = {"cpu": 5, "cuda": 3}, {"cpu": 9, "cuda": 5}
_MOST_SPANS = 15
#: What waking a cell and hearing from it takes on a CPU with a core to spare.
_WAKING_US = 150.0
#: A cell's own samples: at least after each span, and at most in all.
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 50
#: Work that usually goes on for this long after the timed stream's end is on another stream.
_LATE_US = 100.0
#: A tiny kernel that takes longer has waited for another process's turn on the GPU.
_PROMPT_US, _PROBES = 400.0, 40


class TrustedFailure(GpurunError):
    """A cell failed that runs no untrusted code."""

    def __init__(self, rejection: Rejected) -> None:
        super().__init__(rejection.reason)
        self.cause = rejection.cause


@dataclass
class Side:
    remote: Remote
    handle: int
    #: For what it may do to its arguments.
    variant: Variant = field(default_factory=Variant)
    #: Its code is not under suspicion, so its results need no check.
    trusted: bool = False
    announce: Callable[[], None] = lambda: None
    failure: Check | None = None
    gated: bool = True
    us: list[float] = field(default_factory=list)
    mhz: list[int] = field(default_factory=list)
    late: list[float] = field(default_factory=list)
    spans: list[float] = field(default_factory=list)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold against it the first thing that goes wrong. A trusted side's failure is nobody's to catch."""
        self.announce()
        try:
            yield
        except Rejected as error:
            if self.trusted:
                raise TrustedFailure(error) from None
            self.failure = self.failure or Check(False, error.cause, error.reason, error.element)


class Examiner(Protocol):
    windows: Windows
    #: Some side may change its inputs.
    in_place: bool

    def draw(self) -> Parcel:
        """Arguments from a secret seed."""

    def ask(self) -> Question: ...


def gpu_is_free() -> bool:
    probe = torch.zeros(1, device="cuda")
    for _ in range(_PROBES):
        began = time.perf_counter()
        probe.neg_()
        torch.cuda.synchronize()
        if time.perf_counter() - began < _PROMPT_US / 1e6:
            return True
    return False


class Match:
    """`anchor` is trusted, and shows what a span costs besides its calls. It may be one of the sides."""

    def __init__(
        self,
        device: Device,
        mode: Mode,
        sides: Sequence[Side],
        anchor: Side,
        examiner: Examiner,
        *,
        alone: bool,
    ) -> None:
        """`alone`: nobody else was using the GPU before the untrusted code was loaded."""
        self._kind, self._mode, self._examiner = device.kind, mode, examiner
        self._sides, self._anchor, self._watching = sides, anchor, alone and device.kind == "cuda"
        self._random = random.SystemRandom()
        self._queueing = by_device_clock(mode, gpu=device.kind == "cuda")
        self._overheads: list[float] = []
        self._slacks: list[float] = []
        self._calls = 1
        #: What puts the first slot back as it was, if some side may change it.
        self._restoring: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _running(self) -> list[Side]:
        return [side for side in self._sides if not side.failure]

    def play(self, seconds: float, *, written: int, lone: bool = False) -> list[Series | None]:
        """Each side's samples, or None if it failed. `written` is the size of a call's results.

        `lone`: every call has to find its arguments at the same addresses.
        """
        began = time.monotonic()
        parcel = self._examiner.draw()
        drawing = time.monotonic() - began
        self._warm_up([parcel])
        size = parcel.size
        del parcel
        for _ in range(2):
            self._sample()
        times = [max(side.us[-1], 1.0) for side in self._running()] or [math.inf]
        room = _MOST_BYTES[self._kind] / (size + written)
        wanted = min(
            math.ceil(_SPAN_US[self._kind] / min(times)), _LONGEST_SPAN_US / max(times), room, 0.05 / drawing
        )
        self._calls = max(1, min(int(wanted), 1 if lone else _MOST_CALLS[self._kind]))
        self._queueing = self._queueing and all(side.gated for side in self._running())
        if self._calls > 1:
            self._warm_up(self._drawn(self._calls))
        for side in self._sides:
            side.us, side.mhz, side.late = [], [], []
        spans = _SPANS[self._kind]
        # The samples that follow each round take a quarter of the time.
        each = max(_FEWEST_SAMPLES, min(int(seconds * 0.25e6 / sum(times)), _MOST_SAMPLES) // spans)
        began = time.monotonic()
        while any(not side.trusted for side in self._running()):
            taken = len(self._overheads)
            enough = taken >= spans or (
                taken >= _FEWEST_SPANS[self._kind] and time.monotonic() - began > seconds
            )
            if enough and (taken >= _MOST_SPANS or not self._disturbed()):
                break
            if self._round():
                for _ in range(each):
                    self._sample()
        for side in self._running():
            with side.turn():
                if not side.trusted and side.late and quantile(side.late, 0.25) > _LATE_US:
                    raise escaped(f"{median(side.late):.0f} us of its work runs")
        return [self._series(side) for side in self._sides]

    def _disturbed(self) -> bool:
        """Whether some side has had no span nearly as short as its samples say, as on a busy machine."""
        least = min(self._overheads) + max(self._slacks)
        return any(min(side.spans) > least + 1.3 * self._calls * min(side.us) for side in self._running())

    def _series(self, side: Side) -> Series | None:
        if side.failure or not side.spans:
            return None
        us, spans, overheads = (
            tuple(round(us, 3) for us in some) for some in (side.us, side.spans, self._overheads)
        )
        witness = Witness(self._calls, spans, overheads, round(median(self._slacks), 3))
        return Series(us, tuple(side.mhz) if all(side.mhz) else (), side.gated, witness=witness)

    def _drawn(self, count: int) -> list[Parcel]:
        return [self._examiner.draw() for _ in range(count)]

    def _copies(self, parcels: Sequence[Parcel]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        window = self._examiner.windows.fitting(parcels)
        self._restoring = parcels[0].pieces(window.slot(0)) if self._examiner.in_place else []
        return window.copies(parcels)

    def _everyone(self) -> list[Side]:
        """On a GPU the untrusted go first, so that their kernels find nothing of an earlier turn."""
        running = self._running()
        untrusted = [side for side in running if not side.trusted]
        trusted = [side for side in running if side.trusted and side is not self._anchor]
        order = [*self._random.sample(untrusted, len(untrusted)), *trusted, self._anchor]
        return order if self._kind == "cuda" else self._random.sample(order, len(order))

    def _warm_up(self, parcels: Sequence[Parcel]) -> None:
        """Have every side allocate what a span needs."""
        window = self._examiner.windows.fitting(parcels)
        copies = self._copies(parcels)
        for side in self._everyone():
            with side.turn():
                side.remote.span(side.handle, parcels, copies, window, [0], gated=False)
                self._expect_quiet(side)

    def _round(self) -> bool:
        """One span of each side. False if the calls could not be queued, and all spans are taken anew."""
        slots = self._random.sample(range(self._calls), min(self._calls, _CHECKED))
        questions = {slot: self._examiner.ask() for slot in slots}
        others = iter(self._drawn(self._calls - len(slots)))
        parcels = [questions[at].parcel if at in questions else next(others) for at in range(self._calls)]
        window = self._examiner.windows.fitting(parcels)
        copies = self._copies(parcels)
        for side in self._everyone():
            with side.turn():
                gc.disable()
                try:
                    span = side.remote.span(side.handle, parcels, copies, window, slots, gated=self._queueing)
                finally:
                    gc.enable()
                if span is None:
                    self._start_over()
                    return False
                self._expect_quiet(side)
                for slot, question in () if side.trusted else questions.items():
                    question.judge(side.variant, span.result(slot), window.slot(slot))
                span.confirm()
                self._keep(side, span)
        return True

    def _keep(self, side: Side, span: Span) -> None:
        if side is not self._anchor:
            side.spans.append(span.us)
            return
        overhead = span.us - span.own_us
        if self._kind == "cpu":
            # The rest is waiting for a core, which the other sides may have been spared.
            overhead = min(overhead, span.slack_us + _WAKING_US)
        side.spans.append(span.own_us + overhead)
        self._overheads.append(overhead)
        self._slacks.append(span.slack_us)

    def _start_over(self) -> None:
        """The GPU's queue holds about a thousand launches."""
        self._queueing = self._calls > 1
        self._calls = max(1, self._calls // 4)
        self._overheads, self._slacks = [], []
        for side in (*self._sides, self._anchor):
            side.spans = []

    def _sample(self) -> None:
        running = self._running()
        for side in self._random.sample(running, len(running)):
            for there, here in self._restoring:
                there.copy_(here)
            with side.turn():
                us, mhz, late, side.gated = side.remote.sample(side.handle, self._mode)
                side.us.append(us)
                side.mhz.append(mhz)
                side.late.append(late)
                self._expect_quiet(side)

    def _expect_quiet(self, side: Side) -> None:
        if self._watching and not side.trusted and not gpu_is_free():
            side.remote.cell.close()
            raise Rejected("stream", "it left work running on the GPU, which would slow the others down")
