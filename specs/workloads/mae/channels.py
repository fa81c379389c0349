"""Windows of Wi-Fi channel state information, as standardised amplitudes.

A window is (antennas, packets, subcarriers). Amplitudes only: commodity cards add a random phase to every
packet.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy
import torch
from torch import Tensor

ANTENNAS = 3
PACKETS = 32
PACKET_RATE = 200.0
#: A 20 MHz 802.11n channel: 56 subcarriers, 312.5 kHz apart.
SUBCARRIERS = 56
SPACING = 312.5e3
STILL_PATHS = 6
MOVING_PATHS = 2
DELAY_SPREAD = 60e-9
#: Hertz. A body that moves at 0.3 m/s shifts a 5 GHz reflection by up to this much.
DOPPLER = 10.0
NOISE = 0.03
_BLOCK = 256


def synthetic(count: int) -> Tensor:
    """Rooms with still and moving reflectors. Window `i` is the same whatever `count` is."""
    blocks = [_rooms(torch.Generator().manual_seed(seed)) for seed in range(math.ceil(count / _BLOCK))]
    return torch.cat(blocks)[:count]


def _rooms(generator: torch.Generator) -> Tensor:
    paths = STILL_PATHS + MOVING_PATHS
    delay, angle, speed = torch.rand(3, _BLOCK, paths, generator=generator)
    delay = delay * 4 * DELAY_SPREAD
    moving = torch.arange(paths) >= STILL_PATHS
    gain = torch.randn(_BLOCK, paths, dtype=torch.complex64, generator=generator)
    gain = gain * torch.exp(-delay / (2 * DELAY_SPREAD)) * torch.where(moving, 0.5, 1.0)

    def rotations(turns_per_index: Tensor, length: int) -> Tensor:
        return torch.exp(2j * math.pi * turns_per_index[..., None] * torch.arange(length))

    response = torch.einsum(
        "npa,npt,nps->nats",
        gain[..., None] * rotations(torch.cos(math.pi * angle) / 2, ANTENNAS),
        rotations((2 * speed - 1) * moving * DOPPLER / PACKET_RATE, PACKETS),
        rotations(-delay * SPACING, SUBCARRIERS),
    )
    noise = torch.randn(response.shape, dtype=torch.complex64, generator=generator)
    return standardised((response + NOISE * noise).abs())


def standardised(amplitudes: Tensor) -> Tensor:
    """Mean 0 and variance 1 for each antenna of each window, so predicting nothing has a loss of 1."""
    deviation, mean = torch.std_mean(amplitudes, dim=(2, 3), keepdim=True, correction=0)
    return (amplitudes - mean) / deviation.clamp_min(1e-12)


def recorded(folder: Path, count: int) -> Tensor:
    """The first `count` windows of a folder's `.npy` files, in the order of their paths.

    A file holds real or complex numbers, shaped (windows, antennas, packets, subcarriers).
    """
    paths = sorted(folder.rglob("*.npy"))
    if not paths:
        raise SystemExit(f"error: {folder} is not a folder with .npy files in it")
    parts: list[Tensor] = []
    for path in paths:
        part = _read(path, count)
        if parts and part.shape[1:] != parts[0].shape[1:]:
            shapes = f"{tuple(part.shape[1:])}, but those of {paths[0].name} are {tuple(parts[0].shape[1:])}"
            raise SystemExit(f"error: {path}: its windows are {shapes}")
        parts.append(part)
        count -= len(part)
        if count == 0:
            break
    return torch.cat(parts)


def _read(path: Path, count: int) -> Tensor:
    try:
        array = numpy.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {path} is not a NumPy array of numbers: {error}") from None
    if array.ndim != 4 or array.size == 0 or array.dtype.kind not in "iufc":
        wanted = "numbers shaped (windows, antennas, packets, subcarriers)"
        raise SystemExit(f"error: {path} holds {array.dtype} shaped {array.shape}, not {wanted}")
    values = numpy.abs(array[:count]) if array.dtype.kind == "c" else array[:count]
    amplitudes = torch.from_numpy(numpy.array(values, dtype=numpy.float32))
    if not amplitudes.isfinite().all():
        raise SystemExit(f"error: {path} holds NaN or infinite values")
    return standardised(amplitudes)
