"""Restores `get_nxt_con` to `get_next_connection`: a word for each part, chosen in view of the others."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ..blocks import Block
from ..training import save_atomically
from .words import WORDS

WEIGHTS_VERSION = 1
PARTS = 5
LETTERS = 8
#: A letter's code is its place here. The space pads parts and names.
ALPHABET = " abcdefghijklmnopqrstuvwxyz"
#: A word's code is its place here. The empty word answers a padded part.
VOCABULARY = ["", *WORDS]
_WORD_CODES = {word: code for code, word in enumerate(VOCABULARY)}
_LETTER_WIDTH = 32


def _parts(name: str) -> list[str]:
    parts = name.split("_")
    return parts + [""] * (PARTS - len(parts))


def letter_codes(names: Sequence[str]) -> Tensor:
    """(names, PARTS, LETTERS), from the first letters of each part of lower-case names."""
    text = "".join(part[:LETTERS].ljust(LETTERS) for name in names for part in _parts(name))
    return torch.tensor([ALPHABET.index(letter) for letter in text]).view(len(names), PARTS, LETTERS)


def word_codes(names: Sequence[str]) -> Tensor:
    return torch.tensor([[_WORD_CODES[word] for word in _parts(name)] for name in names])


def spelled(logits: Tensor) -> list[str]:
    return ["_".join(VOCABULARY[code] for code in row if code) for row in logits.argmax(-1).tolist()]


def agreement(names: Sequence[str], others: Sequence[str]) -> float:
    return sum(name == other for name, other in zip(names, others, strict=True)) / len(names)


class Restorer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.width, self.depth = width, depth
        self.letters = nn.Embedding(len(ALPHABET), _LETTER_WIDTH)
        self.spell = nn.Sequential(
            nn.Linear(LETTERS * _LETTER_WIDTH, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.positions = nn.Parameter(0.02 * torch.randn(PARTS, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.words = nn.Linear(width, len(VOCABULARY))

    def forward(self, letters: Tensor) -> Tensor:
        """Logits shaped (names, PARTS, words)."""
        logits: Tensor = self.words(
            self.blocks(self.spell(self.letters(letters).flatten(2)) + self.positions)
        )
        return logits

    def save(self, path: Path) -> None:
        weights = {name: weight.cpu() for name, weight in self.state_dict().items()}
        config = {"width": self.width, "depth": self.depth}
        save_atomically({"version": WEIGHTS_VERSION, "config": config, "model": weights}, path)

    @classmethod
    def load(cls, path: Path) -> Restorer:
        saved = torch.load(path, weights_only=True)
        model = cls(**saved["config"])
        model.load_state_dict(saved["model"])
        return model.eval()
