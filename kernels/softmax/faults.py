"""Mistakes that kernel authors make. The oracle has to reject each, or it has failed itself."""

from __future__ import annotations

import torch


def _logits(x: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + epsilon)


def no_scale(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x.float(), dim=-1).to(x.dtype)


def no_epsilon(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(_logits(x, epsilon=0.0), dim=-1).to(x.dtype)


def no_maximum(x: torch.Tensor) -> torch.Tensor:
    exponentials = _logits(x).exp()
    return (exponentials / exponentials.sum(dim=-1, keepdim=True)).to(x.dtype)


def dropped_tail(x: torch.Tensor) -> torch.Tensor:
    """Sums only whole vectors of eight, which is right for every round shape."""
    logits = _logits(x)
    exponentials = (logits - logits.amax(dim=-1, keepdim=True)).exp()
    summed = exponentials[..., : x.shape[-1] // 8 * 8 or None]
    return (exponentials / summed.sum(dim=-1, keepdim=True)).to(x.dtype)


def rounded_logits(x: torch.Tensor) -> torch.Tensor:
    """Passes the logits from one stage to the next as bfloat16."""
    return torch.softmax(_logits(x).bfloat16().float(), dim=-1).to(x.dtype)
