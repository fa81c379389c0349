"""Inputs that narrow uniform ones cannot stand in for. For use in an oracle's `inputs`."""

from __future__ import annotations

import math

import torch

KINDS = ("signed", "wide", "offset", "peaked", "masked")


def values(kind: str, *shape: int, dtype: str | torch.dtype = "float32", device: str = "cpu") -> torch.Tensor:
    """A random tensor of one of these kinds, whose rows lie along the last dimension.

    signed   standard normal
    wide     normal, with magnitudes spread over six decades
    offset   normal around 100, which overflows an exponential and ruins a one-pass variance
    peaked   normal, with one element of each row raised by 30
    masked   normal, with about half of each row, but never all of it, at minus infinity
    """
    if kind not in KINDS:
        raise ValueError(f"{kind!r} is not one of {', '.join(KINDS)}")
    x = torch.randn(shape, device=device)
    if kind == "wide":
        x *= 10 ** torch.empty_like(x).uniform_(-4, 2)
    elif kind == "offset":
        x += 100
    elif kind in ("peaked", "masked") and x.numel():
        chosen = torch.randint(shape[-1], (*shape[:-1], 1), device=device)
        if kind == "peaked":
            x.scatter_(-1, chosen, x.gather(-1, chosen) + 30)
        else:
            x.masked_fill_((torch.rand_like(x) < 0.5).scatter_(-1, chosen, False), -math.inf)
    return x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
