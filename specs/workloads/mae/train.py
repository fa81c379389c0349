"""Pretrain the autoencoder, and leave its weights in $GPURUN_OUT/mae.pt."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor

from ..outputs import out, write_metrics
from ..training import Schedule, device_name, fit, pick_device, save_atomically
from . import channels
from .model import PATCH, MaskedAutoencoder

WEIGHTS_VERSION = 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="a folder of .npy files; empty for synthetic channels")
    for name in ("--samples", "--batch", "--epochs", "--width", "--depth"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--hours", "--mask-ratio", "--learning-rate", "--checkpoint-seconds"):
        parser.add_argument(name, type=float, required=True)
    return parser.parse_args()


def load(data: str, samples: int) -> Tensor:
    windows = channels.recorded(Path(data), samples) if data else channels.synthetic(samples)
    count, _, packets, subcarriers = windows.shape
    if count < 2:
        raise SystemExit("error: training needs at least two windows, since one is held out")
    if (packets // PATCH) * (subcarriers // PATCH) < 2:
        size = f"{packets} packets by {subcarriers} subcarriers"
        raise SystemExit(f"error: a window of {size} holds fewer than two {PATCH} by {PATCH} patches")
    return windows


def main() -> None:
    options = parse()
    device = pick_device()
    windows = load(options.data, options.samples).to(device)
    # The last tenth, not a random one: neighbouring windows of a recording are near copies.
    training, held_out = windows.tensor_split([-max(len(windows) // 10, 1)])
    shape = dict(zip(("antennas", "packets", "subcarriers"), windows.shape[1:], strict=True))
    config = {**shape, "width": options.width, "depth": options.depth}
    torch.manual_seed(0)
    model = MaskedAutoencoder(**config).to(device)
    parameters = sum(weight.numel() for weight in model.parameters())
    print(f"{parameters:,} parameters, {len(training):,} windows, on {device_name(device)}", flush=True)
    half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def loss(batch: Tensor, generator: torch.Generator | None = None) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            error: Tensor = model(batch, options.mask_ratio, generator)
        return error

    def held_out_loss() -> float:
        same_masks = torch.Generator(device).manual_seed(0)
        batches = torch.split(held_out, options.batch)
        return math.fsum(loss(batch, same_masks).item() * len(batch) for batch in batches) / len(held_out)

    schedule = Schedule(
        samples=len(training),
        batch=options.batch,
        epochs=options.epochs,
        learning_rate=options.learning_rate,
        seconds=options.hours * 3600,
        checkpoint_seconds=options.checkpoint_seconds,
    )
    progress = fit(model, schedule, lambda indices: loss(training[indices]), held_out_loss)
    weights = {"version": WEIGHTS_VERSION, "config": config, "model": model.cpu().state_dict()}
    save_atomically(weights, out("mae.pt"))
    write_metrics(
        device=device_name(device),
        parameters=parameters,
        windows=len(windows),
        steps=progress.step,
        finished=progress.step == schedule.steps,
        resumed_from_step=progress.resumed_from_step,
        training_seconds=round(progress.seconds, 2),
        first_loss=progress.losses[0],
        last_loss=progress.losses[-1],
        losses=progress.losses,
    )


if __name__ == "__main__":
    main()
