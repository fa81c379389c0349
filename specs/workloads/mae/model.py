"""A masked autoencoder: the encoder sees only the visible patches, and a thin decoder fills in the rest."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ..blocks import Block

#: A patch covers this many packets and subcarriers, of every antenna.
PATCH = 8


def patches(windows: Tensor) -> Tensor:
    """(windows, antennas, packets, subcarriers) to (windows, patches, values), without the ragged edges."""
    tiles = windows.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH)
    return tiles.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def _positions(rows: int, columns: int, width: int) -> Tensor:
    """Fixed waves over the patch grid: half of the width tells the row, the other half the column."""
    frequencies = math.pi * torch.logspace(0, -4, width // 4, base=2)
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    angles = (grid[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class MaskedAutoencoder(nn.Module):
    positions: Tensor

    def __init__(self, antennas: int, packets: int, subcarriers: int, width: int, depth: int) -> None:
        super().__init__()
        values = antennas * PATCH * PATCH
        self.register_buffer("positions", _positions(packets // PATCH, subcarriers // PATCH, width))
        self.embed = nn.Linear(values, width)
        self.encoder = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.hidden_patch = nn.Parameter(torch.zeros(width))
        self.decoder = nn.Sequential(*(Block(width) for _ in range(1 + depth // 4)), nn.LayerNorm(width))
        self.predict = nn.Linear(width, values)

    def forward(self, windows: Tensor, mask_ratio: float, generator: torch.Generator | None = None) -> Tensor:
        """The mean squared error over the hidden patches."""
        truth = patches(windows)
        batch, count, _ = truth.shape
        shown = min(max(round(count * (1 - mask_ratio)), 1), count - 1)
        # Attention ignores order, so the patches can stay shuffled, with the visible ones first.
        order = torch.rand(batch, count, generator=generator, device=windows.device).argsort(dim=1)
        truth, positions = truth.take_along_dim(order[..., None], dim=1), self.positions[order]
        encoded = self.encoder(self.embed(truth[:, :shown]) + positions[:, :shown])
        tokens = torch.cat([encoded, self.hidden_patch.expand(batch, count - shown, -1)], dim=1)
        predicted = self.predict(self.decoder(tokens + positions)[:, shown:])
        return nn.functional.mse_loss(predicted.float(), truth[:, shown:])
