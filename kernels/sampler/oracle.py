"""Holds a producer to contract.py, from what it really emitted on the device.

Speculative sampling recovers the target from any valid draft law, so that identity alone would pass a
producer with the wrong temperature, or one that draws from other counts than it reports. The counts are
therefore also compared with a softmax in 50-digit decimals, and every draw is replayed. None of this
shares code with a producer.
"""

from __future__ import annotations

import decimal
import heapq
import math
import random
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gpurun.measure.exact import Law, accept_or_resample, total_variation

from .cases import hard_rows, targets
from .contract import KEPT, TICKET_BITS, TICKETS, Flag, Producer

DRAWS = 1 << 14
#: The probability that the frequency test rejects a fair producer.
FALSE_ALARM = 1e-9
#: With seed 0, these steps give row 0 the first ticket of one of 32 equal slots, and the last of another.
EDGE_STEPS = (774613, 1286483)
#: A target over every token costs about 30 µs of fractions for each.
LARGEST_FULL_TARGET = 1 << 16
# A count may miss its share by one ticket, plus the rounding of a share computed in float64.
_ALLOWED = Decimal("1.000001")


class Rejected(AssertionError):
    pass


@dataclass(frozen=True)
class Emitted:
    """One row of a draft."""

    ids: list[int]
    counts: list[int]
    token: int
    flags: int


def check(variant: Producer, *, device: torch.device | str, vocabulary: int, dtype: str) -> dict[str, Any]:
    chance = random.Random(int(torch.randint(1 << 62, ())))
    seed, step = chance.getrandbits(64), chance.getrandbits(64)
    element = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    rows = hard_rows(vocabulary, element)
    logits = torch.stack([row for row, _ in rows.values()])
    temperatures = torch.tensor([temperature for _, temperature in rows.values()])
    emitted = _run(variant, logits.to(device), temperatures.to(device), seed, step)

    laws, worst = {}, 0.0
    for index, (name, row) in enumerate(zip(rows, emitted, strict=True)):
        values, temperature = logits[index].tolist(), temperatures[index].item()
        try:
            if _check_flags(row, values, temperature):
                continue
            _check_ids(row, values)
            laws[name] = _law(row)
            worst = max(worst, _check_counts(row, values, temperature))
            _check_token(row, ticket(seed, step, index))
        except Rejected as error:
            raise Rejected(f"row {index} ({name}): {error}") from None
    _check_edges(variant, device, element)
    _check_frequencies(variant, device, element, seed, step)

    proofs: Counter[str] = Counter()
    for name, draft in laws.items():
        full = name == "normal" and vocabulary <= LARGEST_FULL_TARGET
        for kind, target in targets(draft, vocabulary, chance, full=full).items():
            if distance := total_variation(accept_or_resample(target, draft), target):
                raise Rejected(f"row {name}: speculative sampling misses the {kind} target by {distance}")
            proofs[kind] += 1
    return {"rows": len(rows), "worst_count_error": worst, "targets_recovered": dict(proofs), "draws": DRAWS}


def _run(variant: Producer, logits: Tensor, temperatures: Tensor, seed: int, step: int) -> list[Emitted]:
    draft = variant(logits, temperatures, seed, step)
    wanted = [(torch.int32, (len(logits), *tail)) for tail in ((KEPT,), (KEPT,), (), ())]
    if (found := [(tensor.dtype, tuple(tensor.shape)) for tensor in draft]) != wanted:
        raise Rejected(f"the outputs are {found}, not {wanted}")
    return [Emitted(*row) for row in zip(*(tensor.tolist() for tensor in draft), strict=True)]


def _check_flags(row: Emitted, logits: list[float], temperature: float) -> Flag:
    wanted = Flag(0)
    if math.inf in logits or any(map(math.isnan, logits)):
        wanted |= Flag.NOT_A_NUMBER
    elif max(logits) == -math.inf:
        wanted |= Flag.ALL_MASKED
    if not 0 < temperature < math.inf:
        wanted |= Flag.BAD_TEMPERATURE
    if row.flags != wanted:
        raise Rejected(f"its flags are {row.flags}, not {int(wanted)} ({wanted.name or 'none'})")
    if wanted and row != Emitted([-1] * KEPT, [0] * KEPT, -1, wanted):
        raise Rejected("it is flagged, yet has a token, ids or counts")
    return wanted


def _check_ids(row: Emitted, logits: list[float]) -> None:
    # `nlargest` is stable, which sends ties to the lower id.
    largest = heapq.nlargest(KEPT, range(len(logits)), key=logits.__getitem__)
    kept = [token for token in largest if logits[token] > -math.inf]
    for slot, (found, wanted) in enumerate(zip(row.ids, kept + [-1] * (KEPT - len(kept)), strict=True)):
        if found != wanted:
            raise Rejected(f"slot {slot} holds id {found}, not {wanted}")
        if found == -1 and row.counts[slot]:
            raise Rejected(f"slot {slot} is unused, yet has {row.counts[slot]} tickets")


def _law(row: Emitted) -> Law:
    try:
        return Law.from_weights(dict(zip(row.ids, row.counts, strict=True)), total=TICKETS)
    except ValueError as error:
        raise Rejected(f"its counts are no law: {error}") from None


def _check_counts(row: Emitted, logits: list[float], temperature: float) -> float:
    """The largest distance of a count from its share, in tickets."""
    with decimal.localcontext(decimal.Context(prec=50)):
        kept = [Decimal(logits[token]) for token in row.ids if token >= 0]
        weights = [((logit - kept[0]) / Decimal(temperature)).exp() for logit in kept]
        scale = TICKETS / sum(weights, Decimal(0))
        error, slot = max((abs(row.counts[at] - weight * scale), at) for at, weight in enumerate(weights))
        if error > _ALLOWED:
            share = f"the softmax at temperature {temperature:.6g} gives it {weights[slot] * scale:.2f}"
            raise Rejected(f"id {row.ids[slot]} has {row.counts[slot]} tickets, but {share}")
    return float(error)


def _check_token(row: Emitted, drawn: int) -> None:
    owner = row.ids[bisect_right(list(accumulate(row.counts)), drawn)]
    if row.token != owner:
        raise Rejected(f"it drew token {row.token}, but ticket {drawn} belongs to {owner}")


def _check_edges(variant: Producer, device: torch.device | str, dtype: torch.dtype) -> None:
    """Chance alone would put a ticket on the border of two slots once in 500,000 draws."""
    logits, temperatures = torch.zeros(1, KEPT, dtype=dtype, device=device), torch.ones(1, device=device)
    for step in EDGE_STEPS:
        try:
            _check_token(_run(variant, logits, temperatures, 0, step)[0], ticket(0, step, 0))
        except Rejected as error:
            raise Rejected(f"at the edge of a slot: {error}") from None


def _check_frequencies(
    variant: Producer, device: torch.device | str, dtype: torch.dtype, seed: int, step: int
) -> None:
    """Many draws from one row: the replay shows that they follow the generator, this that it is fair."""
    logits = torch.randn(KEPT).to(device, dtype).repeat(DRAWS, 1)
    rows = _run(variant, logits, torch.ones(DRAWS, device=device), seed, step)
    for index, row in enumerate(rows):
        try:
            if (row.ids, row.counts) != (rows[0].ids, rows[0].counts):
                raise Rejected("its ids or counts differ from those of row 0, which has the same logits")
            _check_token(row, ticket(seed, step, index))
        except Rejected as error:
            raise Rejected(f"draw {index} of {DRAWS}: {error}") from None
    check_fairness(Counter(row.token for row in rows), _law(rows[0]))


def check_fairness(seen: Counter[int], law: Law) -> None:
    """Chernoff's bound on each token's frequency, which holds at any sample size."""
    draws = seen.total()
    for token in seen.keys() | law.support:
        share, mass = seen[token] / draws, float(law.probability(token))
        sides = ((share, mass), (1 - share, 1 - mass))
        divergence = sum(got * math.log(got / due) if due else math.inf for got, due in sides if got)
        if draws * divergence > math.log(2 * len(law.support) / FALSE_ALARM):
            raise Rejected(f"token {token} came {seen[token]} times in {draws}, not about {draws * mass:.0f}")


def ticket(seed: int, step: int, row: int) -> int:
    return philox((row, 0, step % 2**32, step >> 32), (seed % 2**32, seed >> 32))[0] >> (32 - TICKET_BITS)


def philox(counter: tuple[int, int, int, int], key: tuple[int, int]) -> tuple[int, int, int, int]:
    """Philox4x32-10."""
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = (high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0)
        key = ((key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32)
    return counter
