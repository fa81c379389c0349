"""The transformer layer that the example models are built from."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 32


class Block(nn.Module):
    """Pre-norm attention and a feed-forward layer, over (batch, tokens, width)."""

    def __init__(self, width: int, *, causal: bool = False) -> None:
        super().__init__()
        if width <= 0 or width % HEAD_WIDTH:
            raise ValueError(f"the width must be a positive multiple of {HEAD_WIDTH}, not {width}")
        self.causal = causal
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        out: Tensor = x + self.down(functional.gelu(self.up(self.forward_norm(x))))
        return out
