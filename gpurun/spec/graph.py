"""Ordering things that need one another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


class CycleError(Exception):
    def __init__(self, names: list[str]) -> None:
        super().__init__(" → ".join(names))
        #: Each needs the next, and the last is the first again.
        self.names = names


def in_order(needs: Mapping[str, Iterable[str]], wanted: Iterable[str] | None = None) -> list[str]:
    """`wanted` (default: all) in their own order, but each after all that it needs."""
    done: dict[str, None] = {}
    for start in needs if wanted is None else wanted:
        trail = {} if start in done else {start: iter(needs[start])}
        while trail:
            name = next(reversed(trail))
            need = next((need for need in trail[name] if need not in done), None)
            if need is None:
                done[trail.popitem()[0]] = None
            elif need in trail:
                names = list(trail)
                raise CycleError([*names[names.index(need) :], need])
            else:
                trail[need] = iter(needs[need])
    return list(done)
