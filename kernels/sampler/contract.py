"""What a draft producer for speculative decoding promises.

`produce(logits, temperatures, seed, step)` takes logits shaped (rows, vocabulary), a float32 temperature for
each row, and two integers below 2**64. For each row it does this:

1. It keeps the 32 largest logits, largest first and ties to the lower id. A masked logit (-inf) is never
   kept. Unused slots hold id -1 and count 0.
2. It shares out exactly 2**24 tickets among them, each count within one ticket of its share by
   softmax(logit / temperature).
3. It draws a ticket: the top 24 bits of the first word of Philox4x32-10, with `seed` as the key and
   (row, 0, low half of `step`, high half) as the counter. Tickets are numbered through the slots in order,
   and the token is the ticket's owner.

The counts are therefore the draft's law itself, not an estimate of it, and a verifier can divide by them.
A row that cannot be sampled gets flags, the token -1 and only unused slots.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntFlag
from typing import NamedTuple

import torch
from torch import Tensor

KEPT = 32
TICKET_BITS = 24
TICKETS = 1 << TICKET_BITS
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LARGEST_VOCABULARY = 1 << 30


class Flag(IntFlag):
    #: A logit is NaN, or +inf, whose softmax is NaN.
    NOT_A_NUMBER = 1
    ALL_MASKED = 2
    #: The temperature is not a finite number above zero.
    BAD_TEMPERATURE = 4


class Draft(NamedTuple):
    """All int32: `ids` and `counts` are (rows, 32), `tokens` and `flags` are (rows,)."""

    ids: Tensor
    counts: Tensor
    tokens: Tensor
    flags: Tensor


Producer = Callable[[Tensor, Tensor, int, int], Draft]


def validate(logits: Tensor, temperatures: Tensor, seed: int, step: int) -> None:
    if logits.ndim != 2 or logits.dtype not in DTYPES or not 0 < logits.shape[1] <= LARGEST_VOCABULARY:
        found = f"{logits.dtype} shaped {tuple(logits.shape)}"
        raise ValueError(
            f"logits must be float32, float16 or bfloat16 shaped (rows, vocabulary), not {found}"
        )
    wanted = (logits.shape[:1], torch.float32, logits.device)
    if (temperatures.shape, temperatures.dtype, temperatures.device) != wanted:
        raise ValueError("temperatures must be one float32 for each row, on the logits' device")
    if not (0 <= seed < 2**64 and 0 <= step < 2**64):
        raise ValueError(f"seed and step must be from 0 to 2**64 - 1, not {seed} and {step}")
