"""Producers with one fault each, which the oracle has to reject. Most are too small to see by sampling."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from . import portable
from .contract import TICKETS, Draft


def _select_higher_ids(logits: Tensor) -> tuple[Tensor, Tensor]:
    values, ids = portable.select(logits.flip(1))
    return values, logits.shape[1] - 1 - ids


def _draw_low(rows: Tensor, seed: int, step: int) -> Tensor:
    """The modulo bias of a range that is 1% short."""
    return portable.draw(rows, seed, step) % (TICKETS * 99 // 100)


def _draw_one_early(rows: Tensor, seed: int, step: int) -> Tensor:
    """What `<` in the place of `<=` does: each token's first ticket goes to the token before it."""
    return (portable.draw(rows, seed, step) - 1).clamp_min(0)


def _flag_but_not_nan(logits: Tensor, temperatures: Tensor) -> Tensor:
    """A maximum taken with `fmax` passes over NaN."""
    return portable.flag(logits.masked_fill(logits.isnan(), -torch.inf), temperatures)


def wrong_temperature(logits: Tensor, temperatures: Tensor, seed: int, step: int) -> Draft:
    """Too warm by a hundredth of a percent. The counts are a valid law, so the identity still holds."""
    return portable.produce(logits, temperatures * 1.0001, seed, step)


def stuck_counter(logits: Tensor, temperatures: Tensor, seed: int, step: int) -> Draft:
    """Each draw is fair, but every step repeats it."""
    return portable.produce(logits, temperatures, seed, 0)


#: Rounding down loses about 16 tickets of 16,777,216.
lost_mass = partial(portable.produce, apportion=torch.floor)
biased_draw = partial(portable.produce, draw=_draw_low)
off_by_one = partial(portable.produce, draw=_draw_one_early)
wrong_ties = partial(portable.produce, select=_select_higher_ids)
unflagged_nan = partial(portable.produce, flag=_flag_but_not_nan)
