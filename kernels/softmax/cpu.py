"""The C++ kernel, from the folder that SOFTMAX_BUILD names."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")


def torch_threads() -> object:
    """The entry to torch's OpenMP pool. Without one, the kernel starts as many threads of its own."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def cpp(x: torch.Tensor, isa: str | None = None, **case: object) -> Callable[[torch.Tensor], torch.Tensor]:
    """Runs on torch's threads, with the widest vectors that this CPU has unless `isa` says."""
    library = ctypes.CDLL(os.path.join(os.environ["SOFTMAX_BUILD"], "softmax_cpu.so"))
    run = library.softmax_run
    run.restype = ctypes.c_char_p
    pointer, size, number = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
    run.argtypes = [pointer, pointer, size, size, number, number, ctypes.c_char_p, pointer]
    pool = torch_threads()
    chosen = (
        isa or next(name for name in INSTRUCTION_SETS if library.softmax_supports(name.encode()))
    ).encode()

    def kernel(x: torch.Tensor) -> torch.Tensor:
        if not x.is_cpu or x.dim() != 2 or x.dtype not in DTYPES or not x.is_contiguous():
            raise ValueError("expected a contiguous float32, bfloat16 or float16 matrix on the CPU")
        y = torch.empty_like(x)
        dtype, threads = DTYPES.index(x.dtype), torch.get_num_threads()
        if x.numel() and (error := run(x.data_ptr(), y.data_ptr(), *x.shape, dtype, threads, chosen, pool)):
            raise RuntimeError(error.decode())
        return y

    return kernel
