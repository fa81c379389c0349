"""Train the restorer, and leave its weights in $GPURUN_OUT/names.pt."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor

from ..outputs import out, write_metrics
from ..training import Schedule, device_name, fit, pick_device
from .data import read
from .model import Restorer, agreement, letter_codes, spelled, word_codes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    for name in ("--batch", "--epochs", "--width", "--depth"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    options = parser.parse_args()

    device = pick_device()
    short, full = zip(*read(options.data / "training.tsv"), strict=True)
    letters, words = letter_codes(short).to(device), word_codes(full).to(device)
    short, full = zip(*read(options.data / "held-out.tsv"), strict=True)
    held_out_letters, held_out_words = letter_codes(short).to(device), word_codes(full).to(device)
    torch.manual_seed(0)
    model = Restorer(options.width, options.depth).to(device)

    def loss(given: Tensor, wanted: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(model(given).flatten(0, 1), wanted.flatten())

    progress = fit(
        model,
        Schedule(len(letters), options.batch, options.epochs, options.learning_rate),
        lambda indices: loss(letters[indices], words[indices]),
        lambda: loss(held_out_letters, held_out_words).item(),
    )
    with torch.no_grad():
        restored = spelled(model(held_out_letters))
    for given, answer in zip(short[:5], restored, strict=False):
        print(f"{given} -> {answer}")
    model.save(out("names.pt"))
    write_metrics(
        device=device_name(device),
        parameters=sum(weight.numel() for weight in model.parameters()),
        steps=progress.step,
        resumed_from_step=progress.resumed_from_step,
        training_seconds=round(progress.seconds, 2),
        losses=progress.losses,
        accuracy=agreement(restored, full),
    )


if __name__ == "__main__":
    main()
