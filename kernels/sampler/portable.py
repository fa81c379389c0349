"""The producer in plain torch, for any device. Its stages are arguments so that faults.py can swap one."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .contract import KEPT, TICKET_BITS, TICKETS, Draft, Flag, validate

_WORD = 0xFFFFFFFF


def flag(logits: Tensor, temperatures: Tensor) -> Tensor:
    largest = logits.amax(dim=1)
    return (
        ~(largest < math.inf) * int(Flag.NOT_A_NUMBER)
        + (largest == -math.inf) * int(Flag.ALL_MASKED)
        + ~((temperatures > 0) & (temperatures < math.inf)) * int(Flag.BAD_TEMPERATURE)
    )


def select(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest logits and their ids. `topk` would not do: it breaks ties as it pleases."""
    # Adding zero turns -0 into +0, which a radix sort might otherwise tell apart.
    values, ids = (logits + 0.0).sort(dim=1, descending=True, stable=True)
    return values[:, :KEPT], ids[:, :KEPT]


def apportion(shares: Tensor) -> Tensor:
    """Round down, then give the spare tickets to the largest remainders."""
    counts = shares.floor()
    rank = (shares - counts).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return counts + (rank < TICKETS - counts.sum(dim=1, keepdim=True))


def draw(rows: Tensor, seed: int, step: int) -> Tensor:
    """A ticket for each row number."""
    a, b, c, d = rows, *(torch.full_like(rows, word) for word in (0, step & _WORD, step >> 32))
    for turn in range(10):
        # The products wrap around in int64, which keeps the 64 bits that are wanted.
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ ((seed + turn * 0x9E3779B9) & _WORD)) & _WORD, second & _WORD
        c, d = ((first >> 32) ^ d ^ (((seed >> 32) + turn * 0xBB67AE85) & _WORD)) & _WORD, first & _WORD
    return a >> (32 - TICKET_BITS)


def produce(
    logits: Tensor,
    temperatures: Tensor,
    seed: int,
    step: int,
    *,
    flag: Callable[[Tensor, Tensor], Tensor] = flag,
    select: Callable[[Tensor], tuple[Tensor, Tensor]] = select,
    apportion: Callable[[Tensor], Tensor] = apportion,
    draw: Callable[[Tensor, int, int], Tensor] = draw,
) -> Draft:
    validate(logits, temperatures, seed, step)
    flags = flag(logits, temperatures)
    values, ids = select(
        torch.nn.functional.pad(logits, (0, max(KEPT - logits.shape[1], 0)), value=-math.inf)
    )
    used = (values > -math.inf) & (flags == 0)[:, None]
    gaps = values.double() - values[:, :1].double()
    shares = (gaps / temperatures[:, None]).softmax(dim=1) * TICKETS
    ids, counts = ids.where(used, -1), apportion(shares).where(used, 0).long()
    tickets = draw(torch.arange(len(logits), device=logits.device), seed, step)
    slots = (counts.cumsum(dim=1) <= tickets[:, None]).sum(dim=1, keepdim=True).clamp_max(KEPT - 1)
    return Draft(ids.int(), counts.int(), ids.gather(1, slots)[:, 0].int(), flags.int())
