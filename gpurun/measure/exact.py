"""Categorical laws in rational arithmetic, for oracles that prove a sampler right instead of sampling it.

Nothing here rounds, so laws are compared with `==`. It needs no torch.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, KeysView, Mapping
from dataclasses import dataclass
from fractions import Fraction
from types import MappingProxyType

_ZERO = Fraction(0)
_ONE = Fraction(1)


@dataclass(frozen=True)
class Law:
    """A probability for every integer outcome. `masses` keeps the positive ones, which sum to exactly 1."""

    masses: Mapping[int, Fraction]

    def __post_init__(self) -> None:
        for outcome, mass in self.masses.items():
            if not isinstance(mass, Fraction | int):
                raise TypeError(f"the mass of {outcome} is {mass!r}, not a Fraction")
            if mass < 0:
                raise ValueError(f"the mass of {outcome} is negative: {mass}")
        if (total := sum(self.masses.values())) != 1:
            raise ValueError(f"the masses sum to {total}, not 1")
        positive = {outcome: Fraction(mass) for outcome, mass in self.masses.items() if mass}
        object.__setattr__(self, "masses", MappingProxyType(positive))

    @classmethod
    def from_weights(cls, weights: Mapping[int, int] | Iterable[int], *, total: int | None = None) -> Law:
        """The law proportional to integer weights, given by outcome or in order from outcome 0.

        Normalising would hide lost mass, so give `total` when the weights have promised a sum.
        """
        whole: dict[int, int] = {}
        for outcome, weight in weights.items() if isinstance(weights, Mapping) else enumerate(weights):
            try:
                whole[outcome] = operator.index(weight)
            except TypeError:
                raise TypeError(f"the weight of {outcome} is {weight!r}, not an integer") from None
            if whole[outcome] < 0:
                raise ValueError(f"the weight of {outcome} is negative: {weight}")
        found = sum(whole.values())
        if total is not None and found != total:
            raise ValueError(f"the weights sum to {found}, not {total}")
        if found == 0:
            raise ValueError("a law needs at least one positive weight")
        return cls({outcome: Fraction(weight, found) for outcome, weight in whole.items()})

    @property
    def support(self) -> KeysView[int]:
        return self.masses.keys()

    def probability(self, outcome: int) -> Fraction:
        return self.masses.get(outcome, _ZERO)

    def __hash__(self) -> int:
        return hash(frozenset(self.masses.items()))


def total_variation(one: Law, other: Law) -> Fraction:
    """The most by which two laws disagree on the probability of any event."""
    return sum(_excess(one, other).values(), _ZERO)


def acceptance(target: Law, draft: Law, outcome: int) -> Fraction:
    """min(1, p/q): the probability of keeping an outcome that the draft proposed."""
    if outcome not in draft.support:
        raise ValueError(f"the draft cannot propose {outcome}: it gives it no mass")
    return min(_ONE, target.probability(outcome) / draft.probability(outcome))


def acceptance_rate(target: Law, draft: Law) -> Fraction:
    """The probability that a proposal is kept."""
    return sum((mass * acceptance(target, draft, outcome) for outcome, mass in draft.masses.items()), _ZERO)


def residual(target: Law, draft: Law) -> Law | None:
    """(p − q)₊ normalised, which a rejection draws from. None for equal laws, where nothing is rejected."""
    excess = _excess(target, draft)
    total = sum(excess.values())
    return Law({outcome: mass / total for outcome, mass in excess.items()}) if excess else None


def accept_or_resample(target: Law, draft: Law, *, drawn_from: Law | None = None) -> Law:
    """The law of one step of speculative sampling: propose, then keep or draw from the residual.

    That is `target` for every draft, provided that proposals follow the draft. `drawn_from` is the law that
    they really follow, if it is another: the result then shows the bias that this causes.
    """
    proposals = draft if drawn_from is None else drawn_from
    masses = {
        outcome: mass * acceptance(target, draft, outcome) for outcome, mass in proposals.masses.items()
    }
    rejected = 1 - sum(masses.values())
    if (fallback := residual(target, draft)) is not None:
        for outcome, mass in fallback.masses.items():
            masses[outcome] = masses.get(outcome, _ZERO) + rejected * mass
    return Law(masses)


def _excess(one: Law, other: Law) -> dict[int, Fraction]:
    gaps = ((outcome, mass - other.probability(outcome)) for outcome, mass in one.masses.items())
    return {outcome: gap for outcome, gap in gaps if gap > 0}
