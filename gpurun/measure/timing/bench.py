"""Timing one case in one process: rounds in random order, every output checked."""

from __future__ import annotations

import gc
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import cycle, islice

from gpurun.analysis.benchmark import SHORTEST_US
from gpurun.analysis.stats import median, quantile
from gpurun.analysis.stopping import looks_for, risk, rounds_for
from gpurun.lang.cases import expand
from gpurun.measure.frontends.arrays import JaxCall
from gpurun.measure.harness.messages import Assignment, Quota
from gpurun.measure.timing.amounts import with_amounts
from gpurun.measure.timing.limits import Copies, time_product
from gpurun.measure.timing.usage import EnergyMeter, PeakMemory, energy_counter
from gpurun.measure.torch.cores import seconds_waited
from gpurun.measure.torch.nests import tensors_in
from gpurun.measure.torch.rejection import Rejected
from gpurun.measure.torch.timers import DeviceTimer, HostTimer, Stopwatch, Timer, escaped, make_timer
from gpurun.measure.torch.trial import Contender, Session, Trial
from gpurun.model.kinds.benchmark import Benchmark
from gpurun.model.revisions import unmarked
from gpurun.model.samples import CaseRecord, Energy, Series, Timing

_PILOT_ROUNDS = 5
_MOST_DRAWS, _ROUNDS_PER_DRAW = 3, 15
#: Samples of each way to copy, in one process: at least and at most.
_COPIES = 3, 6
#: A variant remembers answers if repeats are this much faster than first sights, on most of so many draws.
_MEMO_RATIO, _MEMO_DRAWS = 1.5, 20
#: Work that usually goes on for this many microseconds after the timed stream's end is on another stream.
_LATE_US = 100.0
#: Waiting for a core for more than this share of the time disturbs the host's clock.
_BUSY = 0.1
#: Unless the spec says, energy is measured for no more results than this.
_FEW_RESULTS = 4
#: A sample that made the heap grow is taken again. If so many do in a row, that is how the variant is.
_GROWING = 3


@dataclass
class _Lane:
    contender: Contender
    watch: Stopwatch = field(default_factory=Stopwatch)
    us: list[float] = field(default_factory=list)
    mhz: list[int] = field(default_factory=list)
    late: list[float] = field(default_factory=list)
    #: Its time on new values, and on the same values again.
    repeats: list[tuple[float, float]] = field(default_factory=list)

    @property
    def series(self) -> Series:
        return Series(
            tuple(round(us, 3) for us in self.us), tuple(self.mhz), self.watch.gated, self.watch.traced
        )


def _running(lanes: Sequence[_Lane]) -> list[_Lane]:
    return [lane for lane in lanes if not lane.contender.failure]


def evening_out(names: Sequence[str]) -> list[int]:
    """Which of a round's calls to repeat, so that each revision's process makes as many as any other.

    By the host's clock, code is up to 20 us quicker in the process that runs more often. The first to be
    repeated is what another side repeats, as it does the baseline for the control.
    """
    parts = [unmarked(name) for name in names]
    calls, sides = Counter(own for own, _ in parts), dict[str | None, list[int]]()
    for at in sorted(range(len(parts)), key=lambda at: -calls[parts[at][0]]):
        sides.setdefault(parts[at][1], []).append(at)
    most = max(map(len, sides.values()), default=0)
    return [at for own in sides.values() for at in islice(cycle(own), most - len(own))]


class Bench:
    def __init__(self, session: Session, measure: Benchmark, order: Assignment) -> None:
        self._session, self._measure, self._order = session, measure, order
        self._random = random.Random(f"{self._measure.seed}/{order.process}")
        session.board.post("calibrating the timer")
        floor_us = next((quota.floor_us for quota in order.quotas if quota), None)
        self._timer = make_timer(session.device, self._measure.mode, floor_us)
        self._product = cache(partial(time_product, self._timer, kind=session.device.kind))
        self._on_device = isinstance(self._timer, DeviceTimer)
        if isinstance(self._timer, DeviceTimer) and not self._timer.traces:
            session.notes.append(
                "CUPTI is not available: times may be 1 us too long, kernels are not listed, "
                "and short work on other streams is not noticed"
            )

    def time(
        self, trial: Trial, contenders: Sequence[Contender], record: CaseRecord, quota: Quota
    ) -> CaseRecord:
        """The record with this process's timing. A contender that fails here is left out of it."""
        lanes = [_Lane(contender) for contender in contenders if not contender.failure]
        baseline = next((lane for lane in lanes if lane.contender.who.name == self._measure.baseline), None)
        control = baseline and _Lane(trial.enter(baseline.contender.who, baseline.contender.variant))
        everyone = [*lanes, *filter(None, [control])]
        for lane in everyone:
            lane.watch.traced = self._on_device and isinstance(lane.contender.function, JaxCall)
            if not lane.contender.calls:
                trial.call(lane.contender, quick=True)
        if not _running(lanes):
            return record
        if not self._order.process:
            record = with_amounts(self._measure, trial, record, _running(lanes)[0].contender)
        moved = record.bytes or quota.bytes
        self._session.board.post("preparing the copies that give the limit")
        copies = Copies(moved, self._session.device.kind, quota.way) if moved else None
        began, waited = time.monotonic(), seconds_waited()
        gc.disable()
        try:
            seconds = self._sample(trial, everyone, copies, quota)
        finally:
            gc.enable()
        busy = seconds_waited() - waited > max(0.02, _BUSY * (time.monotonic() - began))
        if busy and not self._on_device:
            self._session.notes.append("other work kept the measuring threads waiting for a core")
        if baseline and control and control.contender.failure:
            baseline.contender.failure = baseline.contender.failure or control.contender.failure
        if not self._order.process:
            record = replace(
                record, peak_bytes=self._peaks(trial, lanes), energy=self._energies(trial, lanes)
            )
        kernels = self._cross_examine(trial, lanes)
        timing = Timing(
            process=self._order.process,
            variants={lane.contender.who.name: lane.series for lane in _running(lanes)},
            control=control.series if control and baseline in _running(lanes) else None,
            overhead_us=round(self._timer.overhead_us, 3),
            floor_us=round(self._timer.floor_us, 3),
            copies={way: tuple(times) for way, times in copies.times.items()} if copies else {},
            seconds=round(seconds, 6),
        )
        dtypes = [tensor.dtype for tensor in tensors_in(trial.arguments.values) if tensor.is_floating_point()]
        if record.flops and dtypes:
            self._session.board.post("timing a matrix product")
            product, operations = self._product(min(dtypes, key=lambda dtype: dtype.itemsize))
            timing = replace(timing, product=product, product_flops=operations)
        return replace(record, kernels=kernels, timings=(timing,))

    def _take(
        self, trial: Trial, lane: _Lane, timer: Timer, *, quick: bool = True, warm: bool = False
    ) -> float:
        """One sample, or NaN if the variant has failed."""
        run = partial(timer.take, watch=lane.watch)
        while trial.call(lane.contender, run, quick=quick, warm=warm):
            if lane.watch.us is not None:
                return lane.watch.us
        return math.nan

    def _round(self, trial: Trial, lanes: Sequence[_Lane], *, quick: bool = True) -> None:
        running = _running(lanes)
        if not self._on_device:
            repeated = evening_out([lane.contender.who.name for lane in running])
            running += [_Lane(running[at].contender) for at in repeated]
        for lane in self._random.sample(running, len(running)):
            for _ in range(_GROWING):
                us = self._take(trial, lane, self._timer, quick=quick, warm=self._measure.mode != "cold")
                if not lane.watch.grew:
                    break
            lane.us.append(us)
            lane.late.append(lane.watch.late_us)
            if lane.watch.mhz is not None:
                lane.mhz.append(lane.watch.mhz)
        # The collector is off, but outputs caught in reference cycles must not pile up.
        gc.collect(0)

    def _sample(self, trial: Trial, lanes: Sequence[_Lane], copies: Copies | None, quota: Quota) -> float:
        """Take the rounds over several draws of the inputs. Returns the seconds that the rounds took."""
        rounds = quota.rounds or self._pilot(trial, lanes, quota)
        draws, drawing, costs = min(_MOST_DRAWS, max(1, rounds // _ROUNDS_PER_DRAW)), 0.0, []
        seen = not self._order.process or any(lane.contender.variant.setup for lane in lanes)
        for draw in range(draws):
            began = time.monotonic()
            # Nothing is timed only on values that were seen while checking or setting up.
            if drawing <= quota.seconds / 4 and (draw or seen):
                trial.redraw(trial.seed + 1)
            drawing += time.monotonic() - began
            count = rounds * (draw + 1) // draws - rounds * draw // draws
            for number in range(count):
                began = time.monotonic()
                self._round(trial, lanes, quick=draw + 1 < draws or number + 1 < count)
                costs.append(time.monotonic() - began)
            if copies:
                self._session.board.post("timing copies")
                copies.sample(self._timer, min(max(rounds // 2, _COPIES[0]), _COPIES[1]) // draws)
        # A draw's first round also works out the bounds, and the last is checked in full.
        return rounds * median(costs)

    def _pilot(self, trial: Trial, lanes: Sequence[_Lane], quota: Quota) -> int:
        """The number of rounds to take, from the cost and the noise of some that are not kept."""
        costs: list[float] = []
        while not costs or (len(costs) < _PILOT_ROUNDS and sum(costs) < quota.seconds / 4):
            before = time.monotonic()
            self._round(trial, lanes)
            costs.append(time.monotonic() - before)
        needed, overhead, running = math.inf, self._timer.overhead_us, _running(lanes)
        if not self._measure.budget:
            # The control comes last, and counts only beside a lone variant.
            compared = enumerate(running[:-1] if len(running) > 2 else running)
            times = {str(at): [max(us - overhead, SHORTEST_US) for us in lane.us] for at, lane in compared}
            looks = looks_for(self._measure.processes)
            needed = rounds_for(times, self._measure.margin, looks[0], risk(looks, looks[0]))
        for lane in lanes:
            lane.us, lane.mhz, lane.late = [], [], []
        return quota.rounds_at(min(costs), needed)

    def _peaks(self, trial: Trial, lanes: Sequence[_Lane]) -> dict[str, int]:
        peaks = {}
        for contender in (lane.contender for lane in _running(lanes)):
            if isinstance(contender.function, JaxCall):
                with self._session.turn(contender, "running"):
                    peaks[contender.who.name] = contender.function.peak_bytes()
            elif trial.call(contender, peak := PeakMemory(self._session.device.kind), quick=True):
                peaks[contender.who.name] = peak.bytes
        return {name: size for name, size in peaks.items() if size is not None}

    def _energies(self, trial: Trial, lanes: Sequence[_Lane]) -> dict[str, Energy]:
        """Of the variants that can be called again and again without their arguments being restored."""
        measure, uuid, energies = self._measure, self._session.device.uuid, {}
        few = len(expand(measure.cases)) * len(measure.variants) <= _FEW_RESULTS
        wanted = few if measure.energy is None else measure.energy
        read = (
            energy_counter(uuid) if uuid and wanted and not (trial.answer and trial.answer.changed) else None
        )
        for lane in _running(lanes) if read else ():
            variant = lane.contender.variant
            if read and not (variant.mutates or variant.scratch or variant.prepare or measure.random):
                meter = EnergyMeter(read, max(median(lane.us) - self._timer.overhead_us, SHORTEST_US))
                # From its second call on, gradients add up and random draws move on.
                if trial.call(lane.contender, meter, quick=True, checked=False) and meter.energy:
                    energies[lane.contender.who.name] = meter.energy
        return energies

    def _cross_examine(self, trial: Trial, lanes: Sequence[_Lane]) -> dict[str, tuple[str, ...]]:
        """Refuse variants whose samples leave work out. Returns what the others launch."""
        kernels = {}
        for lane in _running(lanes):
            names: list[str] = []
            if self._order.process == 0:
                trial.call(
                    lane.contender, partial(self._timer.audit, watch=lane.watch, names=names), quick=True
                )
                kernels[lane.contender.who.name] = tuple(names[:32])
            if not lane.contender.failure and quantile(lane.late, 0.25) > _LATE_US:
                with self._session.turn(lane.contender, "running"):
                    raise escaped(f"{median(lane.late):.0f} us of its work runs")
        if self._order.process == 0:
            self._refuse_memos(trial, _running(lanes))
        return kernels

    def _refuse_memos(self, trial: Trial, suspects: list[_Lane]) -> None:
        """Time new values and then the same again, treated alike, until each variant has cleared itself."""
        # Sweeping a CPU's caches would take longer than the calls, and tell nothing more.
        timer = self._timer if self._on_device else HostTimer(self._session.device, "warm")
        for _ in range(_MEMO_DRAWS):
            seed, passes = trial.seed + 1, []
            for _ in range(2):
                if not suspects or not trial.redraw(seed, solve=False):
                    return
                passes.append([self._take(trial, lane, timer) for lane in suspects])
            for first, again, lane in zip(*passes, suspects, strict=True):
                lane.repeats.append((first, again))
            suspects = [lane for lane in _running(suspects) if not _cleared(lane.repeats)]
        for lane in suspects:
            first, again = map(median, zip(*lane.repeats, strict=True))
            with self._session.turn(lane.contender, "running"):
                reason = f"it remembers answers: {first:.0f} us on new values, {again:.0f} us on a repeat"
                raise Rejected("memoised", reason)


def _cleared(pairs: Sequence[tuple[float, float]]) -> bool:
    """Two draws with close times clear a variant. It takes six with a slow repeat, which may be a stall."""
    close = sum(abs(first - again) < 0.15 * again + 20 for first, again in pairs)
    return close >= 2 or sum(first <= _MEMO_RATIO * again + 20 for first, again in pairs) >= 6
