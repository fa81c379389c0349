"""How far an element may be from the reference: |got - wanted| <= atol + rtol * |wanted|."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gpurun.core.errors import UsageError

#: A few roundings of each type. float32's leaves room for long sums, and none for TF32.
DEFAULT_RTOL = {"float64": 1e-10, "float32": 3e-5, "float16": 3e-3, "bfloat16": 2.4e-2}
#: Typical magnitudes are taken from at most this many elements.
_SAMPLE = 1 << 16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    #: None: `rtol` times the output's scale, plus `underflow`.
    atol: float | None = None
    underflow: float = 0.0

    def allowed(self, wanted: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """The bound for each element; zero where the reference is not finite."""
        atol = self.rtol * scale + self.underflow if self.atol is None else self.atol
        return wanted.abs().mul_(self.rtol).add_(atol).nan_to_num_(0.0, 0.0)


def choose(stated: Any, output: int, dtype: torch.dtype) -> Tolerance:
    """The tolerance for one output, from a spec's `tolerance` and the defaults."""
    by_output = isinstance(stated, (list, tuple))
    if by_output:
        stated = stated[output] if output < len(stated) else None
    if not isinstance(stated or {}, Mapping):
        raise UsageError(f"a tolerance is a map of rtol and atol, not {stated!r}")
    stated = stated or {}
    flat = {key: stated[key] for key in ("rtol", "atol") if key in stated}
    # One tolerance for all outputs is meant for the floating ones: indices and counts stay exact.
    given = stated.get(dtype_name(dtype), flat if dtype.is_floating_point or by_output else {})
    if not dtype.is_floating_point:
        return Tolerance(given.get("rtol", 0.0), given.get("atol", 0.0))
    info = torch.finfo(dtype)
    # Fast kernels flush float32's subnormals to zero. Narrow types need theirs for ordinary values.
    underflow = info.tiny if info.tiny < 1e-30 else info.tiny * info.eps
    return Tolerance(
        given.get("rtol", DEFAULT_RTOL.get(dtype_name(dtype), info.eps)), given.get("atol"), underflow
    )


def scale_of(rows: torch.Tensor) -> torch.Tensor:
    """For each row of an output, the size of the terms that may have cancelled in it.

    With both signs present that is the root mean square, of the row or of the whole if that is larger.
    With one sign it is the median magnitude, so that the tail of a peaked softmax is still checked.
    """
    if not rows.numel():
        return rows.new_zeros(len(rows), 1)
    low, high = rows.aminmax()
    if not bool(low.isfinite() & high.isfinite()):
        rows = rows.nan_to_num(0.0, 0.0, 0.0)
        low, high = rows.aminmax()
    if low < 0 < high:
        each = torch.linalg.vector_norm(rows, dim=1, keepdim=True) / rows.shape[1] ** 0.5
        scale: torch.Tensor = each.clamp(min=each.square().mean().sqrt())
        return scale
    some = rows.flatten()[:: rows.numel() // _SAMPLE | 1].abs()
    some = some[some > 0]
    return (some.median() if some.numel() else rows.new_zeros(())).expand(len(rows), 1)
