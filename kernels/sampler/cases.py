"""Logits that catch samplers out, and target laws for a draft to be checked against."""

from __future__ import annotations

import math
import random
from itertools import cycle

import torch
from torch import Tensor

from gpurun.measure.exact import Law

from .contract import KEPT

_TEMPERATURES = (0.7, 1.0, 0.05, 1.3, 20.0)
_BAD_TEMPERATURES = (0.0, -0.0, -1.0, math.nan, math.inf)


def hard_rows(vocabulary: int, dtype: torch.dtype) -> dict[str, tuple[Tensor, float]]:
    """Logits and a temperature, by a name for failures to quote. Drawn from torch's seeded generator."""
    ids, limits = torch.arange(vocabulary), torch.finfo(dtype)

    def noise(scale: float = 3.0) -> Tensor:
        return scale * torch.randn(vocabulary)

    def all_but(count: int) -> Tensor:
        return torch.randperm(vocabulary) >= count

    ordinary = {
        "normal": noise(),
        "negative": noise() - 100,
        "peaked": noise().masked_fill(~all_but(1), 40),
        "rising": noise().sort().values,
        "falling": noise().sort(descending=True).values,
        "all equal": torch.full((vocabulary,), 2.5),
        "many ties": noise().round().clamp_max(4),
        "signed zeros": torch.zeros(vocabulary).copysign(noise()),
        # Where a kernel gives one thread every 256th or 1024th group of logits, one thread holds them all.
        "strided leaders": noise(1) + 10 * (ids % 8192 < KEPT // 8),
        "leaders at both ends": noise(1) + 10 * ((ids < KEPT // 2) | (ids >= vocabulary - KEPT // 2)),
        **{f"{n} unmasked": noise().masked_fill(all_but(n), -math.inf) for n in (1, KEPT - 1, KEPT + 1)},
    }
    rows = dict(zip(ordinary, zip(ordinary.values(), cycle(_TEMPERATURES), strict=False), strict=True))
    rows |= {
        "widest range": (noise().sign() * limits.max * torch.rand(vocabulary) ** 64, 1e30),
        "lowest finite": (torch.full((vocabulary,), limits.min), 1.0),
        "subnormal": (noise(0.1) * limits.tiny, limits.tiny),
        "nearly greedy": (noise(), 1e-40),
        "all masked": (torch.full((vocabulary,), -math.inf), 1.0),
        "NaN first": (noise().masked_fill(ids == 0, math.nan), 1.0),
        "NaN last": (noise().masked_fill(ids == vocabulary - 1, -math.nan), 1.0),
        "NaN among masks": (torch.full((vocabulary,), math.nan).masked_fill(all_but(1), -math.inf), 1.0),
        "infinite": (noise().masked_fill(~all_but(1), math.inf), 1.0),
        "all masked and temperature 0": (torch.full((vocabulary,), -math.inf), 0.0),
        **{f"temperature {bad}": (noise(), bad) for bad in _BAD_TEMPERATURES},
    }
    return {name: (row.to(dtype), temperature) for name, (row, temperature) in rows.items()}


def targets(draft: Law, vocabulary: int, chance: random.Random, *, full: bool) -> dict[str, Law]:
    """Laws by how their support lies to the draft's. One over a large vocabulary is slow, hence `full`."""

    def over(tokens: list[int] | range) -> Law:
        return Law.from_weights({token: chance.randint(1, 1 << chance.randint(1, 40)) for token in tokens})

    inside = sorted(draft.support)
    some = chance.sample(range(vocabulary), min(vocabulary, 2 * KEPT))
    outside = [token for token in some if token not in draft.support]
    laws = {"equal": draft, "same support": over(inside), "sparse": over(inside[::4] + outside[:4])}
    if outside:
        laws["disjoint"] = over(outside)
    if full:
        laws["full"] = over(range(vocabulary))
    return laws
