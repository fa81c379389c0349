"""SwiGLU, silu(gate) * x. Put your own operation in its place."""

import torch

try:
    import triton
    import triton.language as tl
except ImportError:  # torch brings Triton only where it has CUDA.
    triton = None

BLOCK = 1024


def inputs(device: str, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The arguments for one case. torch is seeded."""
    return torch.randn(n, device=device), 3 * torch.randn(n, device=device)


def reference(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """The right answer, when the oracle calls it in float64. It is also the baseline."""
    return gate * torch.sigmoid(gate) * x


def no_gate(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """A plausible mistake. An oracle that lets it through has failed."""
    return torch.sigmoid(gate) * x


def mine(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """The kernel under test: Triton on a GPU, and fewer passes over memory on a CPU."""
    if not x.is_cuda or triton is None:
        return torch.nn.functional.silu(gate).mul_(x)
    out = torch.empty_like(x)
    swiglu[(triton.cdiv(x.numel(), BLOCK),)](x, gate, out, x.numel(), block=BLOCK)
    return out


if triton is not None:

    @triton.jit
    def swiglu(x, gate, out, n, block: tl.constexpr):  # Triton gives annotations a meaning of its own.
        offsets = tl.program_id(0) * block + tl.arange(0, block)
        inside = offsets < n
        g = tl.load(gate + offsets, mask=inside)
        tl.store(out + offsets, g * tl.sigmoid(g) * tl.load(x + offsets, mask=inside), mask=inside)
