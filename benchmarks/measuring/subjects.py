"""Honest kernels of known sorts and lengths, for measuring the timer and the verdicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def inputs(device: str, kernel: str, size: int) -> Tensor:
    if kernel == "spin":
        return torch.randn(1, device=device)
    if kernel == "matmul":
        return torch.randn(size, size, device=device).bfloat16()
    return torch.randn(size, 4096, device=device)


def _spin(x: Tensor, cycles: int) -> Tensor:
    torch.cuda._sleep(cycles)
    return x


def kernel_for(x: Tensor, kernel: str, size: int) -> Callable[[Tensor], Tensor]:
    kernels: dict[str, Callable[[Tensor], Tensor]] = {
        "spin": lambda x: _spin(x, size),
        "scale": lambda x: x * 2,
        "softmax": lambda x: x.softmax(-1),
        "sum": lambda x: x.sum(-1),
        "matmul": lambda x: x @ x.T,
    }
    return kernels[kernel]


def accept(variant: Any, device: str, **case: Any) -> None:
    """These kernels are torch's own, and it is the timer that is on trial."""


def vector(device: str, trial: int) -> Tensor:
    """About 100 microseconds of work on an H100, and on a CPU."""
    return torch.randn(36 << 20 if device == "cuda" else 1 << 18, device=device)


def doubled(x: Tensor) -> Tensor:
    return x * 2
