"""What one would use without writing a kernel. Each computes in float32, as the kernels do."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable

import torch

Kernel = Callable[[torch.Tensor], torch.Tensor]


def eager(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    logits = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + 1e-6)
    return torch.softmax(logits, dim=-1).to(x.dtype)


def compiled(x: torch.Tensor, **case: object) -> Kernel:
    """torch.compile at its best: specialised to this one shape."""
    kernel: Kernel = torch.compile(eager, dynamic=False, fullgraph=True)
    kernel(x)
    return kernel


def cudnn(x: torch.Tensor, **case: object) -> Kernel:
    """Scaling in torch, then the softmax of the cuDNN that torch loads."""
    library = ctypes.CDLL(f"libcudnn.so.{(torch.backends.cudnn.version() or 0) // 10000}")
    library.cudnnGetErrorString.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, name)(*arguments):
            raise RuntimeError(f"{name} failed: {library.cudnnGetErrorString(status).decode()}")

    nchw = float32 = per_instance = 0
    accurate = 1
    rows, cols = x.shape
    handle, layout = ctypes.c_void_p(), ctypes.c_void_p()
    call("cudnnCreate", ctypes.byref(handle))
    call("cudnnCreateTensorDescriptor", ctypes.byref(layout))
    call("cudnnSetTensor4dDescriptor", layout, nchw, float32, rows, cols, 1, 1)
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))

    def kernel(x: torch.Tensor) -> torch.Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        logits = x * torch.rsqrt(norm.square() / cols + 1e-6)
        y = torch.empty_like(logits)
        source, target = ctypes.c_void_p(logits.data_ptr()), ctypes.c_void_p(y.data_ptr())
        call("cudnnSetStream", handle, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        call("cudnnSoftmaxForward", handle, accurate, per_instance, one, layout, source, zero, layout, target)
        return y.to(x.dtype)

    weakref.finalize(kernel, library.cudnnDestroyTensorDescriptor, layout).atexit = False
    weakref.finalize(kernel, library.cudnnDestroy, handle).atexit = False
    return kernel
