"""Train a small language model for a few steps at one batch size, to learn whether that size fits.

The vocabulary is what fills the memory, as it often does: a step holds the logits, their logarithms and a
gradient at once, which is about 100 MiB for each sequence.
"""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from .blocks import Block
from .outputs import write_metrics
from .training import device_name, pick_device

VOCABULARY = 32768
CONTEXT = 256
WIDTH = 32
TIMED_STEPS = 3


def language_model() -> nn.Module:
    blocks = (Block(WIDTH, causal=True) for _ in range(2))
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), head)


def text(batch: int, device: torch.device) -> Tensor:
    """Tokens whose frequencies follow Zipf's law, like words."""
    return (VOCABULARY ** torch.rand(batch, CONTEXT + 1, device=device)).long() - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, required=True)
    options = parser.parse_args()
    device = pick_device()
    print(f"batch {options.batch} on {device_name(device)}", flush=True)
    torch.manual_seed(0)
    model = language_model().to(device)

    def backward() -> float:
        model.zero_grad()
        tokens = text(options.batch, device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()  # type: ignore[no-untyped-call]
        # Reading the loss waits for the device.
        return loss.item()

    # Before the optimizer, whose import takes seconds: a batch that cannot fit should fail early.
    losses = [backward()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, fused=True)
    optimizer.step()
    # Start-up ends only now, because the optimizer allocates its state in its first step.
    if started := os.environ.get("GPURUN_STARTED"):
        Path(started).touch()
    began = time.perf_counter()
    for _ in range(TIMED_STEPS):
        losses.append(backward())
        optimizer.step()
    write_metrics(
        device=device_name(device),
        batch=options.batch,
        tokens_per_second=round(TIMED_STEPS * options.batch * CONTEXT / (time.perf_counter() - began)),
        first_loss=losses[0],
        last_loss=losses[-1],
    )


if __name__ == "__main__":
    main()
