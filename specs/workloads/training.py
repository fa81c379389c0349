"""A training loop that can be killed at any moment and carries on from its last checkpoint.

Batch order, learning rate and randomness are functions of the step number, so on a CPU an interrupted run
ends with the same weights, bit for bit, as one that was left alone.
"""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from .outputs import folder

CHECKPOINT_VERSION = 1
WARM_UP = 0.05


@dataclass(frozen=True)
class Schedule:
    samples: int
    batch: int
    epochs: int
    learning_rate: float
    #: Training time over all attempts, after which the loop ends early with the weights that it has.
    seconds: float = math.inf
    checkpoint_seconds: float = 60.0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to zero."""
        rise = min(1.0, (step + 1) / (WARM_UP * self.steps))
        return self.learning_rate * rise * (1 + math.cos(math.pi * step / self.steps)) / 2

    def batches(self, first_step: int) -> Iterator[Tensor]:
        first_epoch, done = divmod(first_step, self.steps_per_epoch)
        for epoch in range(first_epoch, self.epochs):
            order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(epoch))
            yield from torch.split(order, self.batch)[done if epoch == first_epoch else 0 :]


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    resumed_from_step: int = 0
    #: The held-out loss before training, after each epoch, and at an early end.
    losses: list[float] = field(default_factory=list)


def pick_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def save_atomically(value: object, path: Path) -> None:
    """Whenever the machine goes away, `path` holds either the old value or the new one."""
    partial = path.with_name(path.name + ".tmp")
    with partial.open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def fit(
    model: nn.Module,
    schedule: Schedule,
    batch_loss: Callable[[Tensor], Tensor],
    held_out_loss: Callable[[], float],
) -> Progress:
    """Train on batches of sample indices. SIGTERM writes a checkpoint and then ends the process."""
    path = folder("GPURUN_CHECKPOINT") / "state.pt"
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)

    def evaluate() -> None:
        with torch.no_grad():
            loss = held_out_loss()
        if not math.isfinite(loss):
            raise SystemExit(f"error: the loss is {loss} at step {progress.step}; lower the learning rate")
        progress.losses.append(loss)
        print(f"step {progress.step}/{schedule.steps}: held-out loss {loss:.4f}", flush=True)

    def save() -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        save_atomically({"version": CHECKPOINT_VERSION, "progress": asdict(progress), **state}, path)
        print(f"step {progress.step}/{schedule.steps}: checkpoint saved", flush=True)

    if path.exists():
        progress = _restore(path, model, optimizer)
    else:
        progress = Progress()
        evaluate()

    terminated = threading.Event()
    handler = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    began = time.monotonic() - progress.seconds
    saved = progress.seconds
    for indices in schedule.batches(progress.step):
        if progress.seconds >= schedule.seconds or terminated.is_set():
            break
        torch.manual_seed(progress.step)
        optimizer.param_groups[0]["lr"] = schedule.rate(progress.step)
        optimizer.zero_grad()
        batch_loss(indices).backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        progress.step += 1
        progress.seconds = time.monotonic() - began
        if progress.step % schedule.steps_per_epoch == 0 or progress.seconds >= schedule.seconds:
            evaluate()
        if progress.seconds - saved >= schedule.checkpoint_seconds:
            save()
            saved = progress.seconds
    save()
    signal.signal(signal.SIGTERM, handler)
    if terminated.is_set():
        # Exiting with 0 here would pass half-trained weights off as the result.
        signal.raise_signal(signal.SIGTERM)
    return progress


def _restore(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> Progress:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state.get("version") != CHECKPOINT_VERSION:
        raise SystemExit(f"error: {path} is not a version {CHECKPOINT_VERSION} checkpoint")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    progress = Progress(**state["progress"])
    progress.resumed_from_step = progress.step
    print(f"step {progress.step}: resumed from the checkpoint", flush=True)
    return progress
