"""Inputs for RMS-scaled softmax, and its definition."""

from __future__ import annotations

import torch

EPSILON = 1e-6


def inputs(
    device: torch.device | str, cols: int, dtype: str, rows: int | None = None, elements: int | None = None
) -> torch.Tensor:
    """`rows` rows, or as many as fit in `elements`, made so that a wrong kernel has nowhere to hide."""
    if rows is None:
        rows = max(1, elements // cols) if elements else 13
    x = torch.randn(rows, cols, device=device)
    # A peak in the last column makes a dropped tail matter, and a constant answer wrong.
    x[1::4, -1] = 6.0
    # One element holds nearly all of this row's energy: its exponential overflows unless the maximum is
    # subtracted first, once there are 8,000 columns or more.
    x[2::64, cols // 3] = 8.0 * cols**0.5
    x[3::8] = -x[3::8].abs() - 1.0
    # From rows so small that epsilon decides their scale to rows that would saturate without one.
    x *= 10.0 ** ((torch.arange(rows, device=device)[:, None] * 3 + 3) % 5 - 3.0)
    return x.clamp_(max=60000.0).to(getattr(torch, dtype))  # float16 ends at 65,504.


def reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x / torch.sqrt(x.square().mean(dim=-1, keepdim=True) + EPSILON), dim=-1)
