"""When a benchmark has sampled enough: the rule of `gpurun.benchmark/2` to `/4`, which `verify` repeats.

A case is looked at after fixed numbers of processes. Each look has its own share of the 5% risk, so the
intervals of all looks hold together with 95%, and stopping at any of them, for any reason, is valid.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpurun.analysis.stats import RISK, middle, student
from gpurun.model.kinds.benchmark import Benchmark, Speedup, TimedCase
from gpurun.model.kinds.oracle import configurations
from gpurun.model.revisions import unmarked

LOOKS = (3, 5, 8)
#: Revisions share no process, so what differs between processes does not cancel, and more are needed.
_REVISIONS_LOOKS = (*LOOKS, 13)
#: The first look has the fewest degrees of freedom, and so gets the largest share. The others split the rest.
_FIRST_SHARE = 0.6
#: An interval that reaches beyond the margin may reach this share of the way from the speed-up to 1.
_PRECISION = 0.25
#: Rounds are planned for an interval this much narrower than it has to be.
_RESERVE = 1.3


def method_for(benchmark: Benchmark, *, gpu: bool) -> int:
    """The earliest that will do, since earlier releases can verify that."""
    if any(unmarked(name)[1] for name in benchmark.variants):
        # On a CPU the margin is wide enough for what differs between processes.
        return 4 if gpu else 3
    return 3 if configurations(benchmark) else 2


def looks_for(processes: int | None, method: int = 2) -> tuple[int, ...]:
    """A stated number of processes is one look, with all of the risk."""
    return (processes,) if processes else _REVISIONS_LOOKS if method == 4 else LOOKS


def risk(looks: Sequence[int], processes: int) -> float:
    """The chance that an interval over so many processes may miss. A look cut short keeps its own."""
    if len(looks) <= 1:
        return RISK
    return RISK * (_FIRST_SHARE if processes <= looks[0] else (1 - _FIRST_SHARE) / (len(looks) - 1))


def _precise(centre: float, margin: float) -> float:
    return max(math.log1p(margin), _PRECISION * abs(centre))


def settled(speedup: Speedup, margin: float) -> bool:
    """It has a verdict, and an interval that also says by how much."""
    if speedup.verdict == "inconclusive" or not speedup.speedup or not speedup.speedup_high:
        return False
    return math.log(speedup.speedup_high / speedup.speedup) <= _precise(math.log(speedup.speedup), margin)


def in_question(names: Collection[str]) -> list[tuple[str, str]]:
    """The pairs that need a verdict: all, or with revisions those that `compare` may set side by side."""
    pairs, parts = list(itertools.combinations(names, 2)), {name: unmarked(name) for name in names}
    count = Counter(own for own, _ in parts.values())

    def counterparts(first: str, second: str) -> bool:
        (one, here), (other, there) = parts[first], parts[second]
        return here != there and (one == other or count[one] == count[other] == 1)

    return [pair for pair in pairs if counterparts(*pair)] or pairs


def decided(row: TimedCase, margin: float, method: int) -> bool:
    """Every pair in question is settled. A lone variant has only its control."""
    needed = itertools.combinations(row.results, 2) if method == 2 else in_question(row.results)
    asked = [way for pair in needed for way in (pair, pair[::-1])]
    pairs = [row.results[one].versus[other] for one, other in asked if other in row.results[one].versus]
    return all(settled(pair, margin) for pair in pairs or filter(None, [row.control]))


def rounds_for(times: Mapping[str, Sequence[float]], margin: float, look: int, chance: float) -> float:
    """The rounds that each of `look` processes needs to settle every pair, judging by these earlier rounds.

    They are a pilot's or other processes', so no process's own samples decide when it stops.
    """
    reach = student(look - 1, chance) / math.sqrt(look) if look > 1 else 1.0
    return max((_rounds(times[a], times[b], margin, reach) for a, b in in_question(times)), default=0)


def _rounds(first: Iterable[float], second: Iterable[float], margin: float, reach: float) -> float:
    logarithms = [math.log(a / b) for a, b in zip(first, second, strict=True)]
    centre, variance = middle(logarithms)
    edge = math.log1p(margin)
    room = min(max(abs(abs(centre) - edge), edge / 4), _precise(centre, margin))
    return (_RESERVE * reach / max(room, 1e-6)) ** 2 * variance * len(logarithms)
