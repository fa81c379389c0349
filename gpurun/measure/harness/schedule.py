"""Which cases the next process of a benchmark times, and for how long."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from gpurun.analysis.benchmark import best_copy, lanes_of, summarise_case
from gpurun.analysis.stats import median
from gpurun.analysis.stopping import decided, risk, rounds_for
from gpurun.measure.harness.messages import Quota
from gpurun.model.kinds.benchmark import Benchmark, TimedCase
from gpurun.model.samples import CaseRecord, Samples

#: Without a `budget`: the seconds for each result and at least, and the most for one case in one process.
RESULT_SECONDS, LEAST_SECONDS, CASE_SECONDS = 0.1, 3.0, 0.3
#: A comparison of revisions is asked once and has to see small changes, so it gets this many times as much.
_PATIENCE = 10
#: Slow variants raise that budget to so many calls of each, up to so many seconds.
_SLOW_CALLS, _SLOW_SECONDS = 100, 60.0
#: The most of the timeout that samples take, without a `budget` and with one.
_TIMEOUT_SHARES = (0.35, 0.7)
#: Later processes have to make up for the noise of the first, which weigh as much in the end.
_LATER_EFFORT = 4
_FIRST_SHARE = 0.25
#: A difference of so many margins is worth further looks, even once the default budget is spent.
_GLARING = 10


class Schedule:
    """The first look gets a share of the budget. What it leaves goes to the cases that it does not decide.

    A stated budget is for samples alone, and so is that of `revisions`. The default one also pays for all
    that further processes cost.
    """

    def __init__(
        self, measure: Benchmark, samples: Samples, cases: int, seconds: float, revisions: bool = False
    ) -> None:
        self._measure, self._samples, self._looks = measure, samples, samples.looks
        self._most = _TIMEOUT_SHARES[bool(measure.budget)] * seconds
        self._revisions, patience = revisions, _PATIENCE if revisions else 1
        self._cap = math.inf if measure.budget else patience * CASE_SECONDS
        usual = max(LEAST_SECONDS, patience * RESULT_SECONDS * cases * len(measure.variants))
        self._budget = self._left = min(measure.budget or usual, self._most)
        self._open = set(range(cases))

    def look_after(self, process: int) -> int:
        return next(look for look in self._looks if look > process)

    def goes_on(self, process: int, records: Sequence[CaseRecord], elapsed: float, start: float = 0) -> bool:
        """Whether there is work for this process. `elapsed` leaves out the turn of the first.

        `start` is the part of it in which processes last started side by side. It is as long for fewer.
        """
        self._open = {at for at in self._open if _timed(records[at])}
        if process == 1 and not self._measure.budget:
            # Handing over between revisions makes a round cost more than its calls, on a CPU far more.
            cost = _round_seconds if self._revisions else _call_seconds
            calls = sum(cost(records[at]) for at in self._open)
            self._budget = min(max(self._budget, min(_SLOW_CALLS * calls, _SLOW_SECONDS)), self._most)
        timings = [timing for record in records for timing in record.timings]
        samples_alone = self._measure.budget or self._revisions
        besides = 0.0 if samples_alone else elapsed - sum(one.seconds for one in timings if one.process)
        self._left = self._budget - sum(one.seconds for one in timings) - besides
        if process not in self._looks:
            return bool(self._open)
        rows = {at: summarise_case(self._samples, records[at]) for at in self._open}
        self._open = {
            at for at, row in rows.items() if not decided(row, self._measure.margin, self._samples.method)
        }
        if process == self._looks[-1] or not self._open:
            return False
        # If not all can go on, those do that are nearest to a verdict.
        start, chosen = min(start, besides), set()
        room = (self._left - start) / (self.look_after(process) - process) - (besides - start) / process
        for at in sorted(self._open, key=lambda at: self._to_settle(records[at], self.look_after(process))):
            if (room := room - Quota.FEWEST * _round_seconds(records[at])) >= 0:
                chosen.add(at)
        if not self._measure.budget and elapsed < self._most:
            chosen |= {at for at in self._open if _glaring(rows[at], self._measure.margin)}
        self._open = chosen
        return bool(chosen)

    def quotas(self, process: int, records: Sequence[CaseRecord], cases: int) -> tuple[Quota | None, ...]:
        look, first, last = self.look_after(process), self._looks[0], self._looks[-1]
        if look == first:
            seconds = self._budget * (1 if first == last else _FIRST_SHARE) / first
        else:
            seconds = max(0.0, self._left) / (last - process)
        if not process:
            return (Quota(min(seconds / cases, self._cap)),) * cases
        needs = {at: self._needed(records[at], look) for at in self._open}
        wanted = {at: min(needs[at] * _round_seconds(records[at]), self._cap) for at in needs}
        shares = _shared(seconds, wanted)
        return tuple(
            _quota(records[at], shares[at], needs[at]) if at in needs else None for at in range(cases)
        )

    def _to_settle(self, record: CaseRecord, look: int) -> float:
        return rounds_for(lanes_of(record), self._measure.margin, look, risk(self._looks, look))

    def _needed(self, record: CaseRecord, look: int) -> float:
        if self._measure.budget:
            return Quota.MOST
        effort = 1 if look == self._looks[0] else _LATER_EFFORT
        return max(Quota.USUAL, effort * self._to_settle(record, look))


def _shared(seconds: float, wanted: Mapping[int, float]) -> dict[int, float]:
    """Equal shares, but what one does not want goes to the others."""
    shares: dict[int, float] = {}
    for at in sorted(wanted, key=wanted.__getitem__):
        shares[at] = min(wanted[at], seconds / (len(wanted) - len(shares)))
        seconds -= shares[at]
    return shares


def _quota(record: CaseRecord, seconds: float, needed: float) -> Quota:
    rounds, copy = Quota(seconds).rounds_at(_round_seconds(record), needed), best_copy(record)
    return Quota(seconds, rounds, record.timings[0].floor_us, record.bytes, copy[1] if copy else None)


def _glaring(row: TimedCase, margin: float) -> bool:
    """A large difference from the baseline that noise has left without a verdict."""
    open_ = [one.speedup or 1.0 for one in row.results.values() if one.verdict == "inconclusive"]
    return any(abs(math.log(speedup)) > _GLARING * max(margin, 0.01) for speedup in open_)


def _timed(record: CaseRecord) -> bool:
    return bool(record.timings) and not record.unfit and any(check.passed for check in record.checks.values())


def _call_seconds(record: CaseRecord) -> float:
    return sum(median(times) for times in lanes_of(record).values()) / 1e6


def _round_seconds(record: CaseRecord) -> float:
    timing = record.timings[-1]
    return timing.seconds / max((len(series.us) for series in timing.variants.values()), default=1)
