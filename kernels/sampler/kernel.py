"""The CUDA producer, through ctypes. $SAMPLER_BUILD names the folder that build.py wrote."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .build import LIBRARY
from .contract import DTYPES, KEPT, Draft, validate


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "temperatures", *Draft._fields)),
        ("row_stride", ctypes.c_int64),
        ("seed", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
        ("rows", ctypes.c_int32),
        ("vocabulary", ctypes.c_int32),
    )


@cache
def _library() -> ctypes.CDLL:
    path = Path(os.environ.get("SAMPLER_BUILD", "."), LIBRARY).absolute()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist: run build.py, and set SAMPLER_BUILD to its folder")
    library = ctypes.CDLL(str(path))
    library.sampler_produce.argtypes = [ctypes.POINTER(_Arguments), *[ctypes.c_int] * 3, ctypes.c_void_p]
    library.sampler_produce.restype = ctypes.c_char_p
    return library


def produce(logits: Tensor, temperatures: Tensor, seed: int, step: int) -> Draft:
    validate(logits, temperatures, seed, step)
    if not logits.is_cuda:
        raise ValueError(f"the logits are on {logits.device}; use portable.produce there")
    # Rows may lie at any distance from each other, as in `logits[:, -1]`, but each must be dense.
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    temperatures = temperatures.contiguous()
    rows, vocabulary = logits.shape
    shapes = [(rows, KEPT), (rows, KEPT), (rows,), (rows,)]
    draft = Draft(*(logits.new_empty(shape, dtype=torch.int32) for shape in shapes))
    if rows == 0:
        return draft
    pointers = (tensor.data_ptr() for tensor in (logits, temperatures, *draft))
    # The library selects the device for this thread; the context puts the caller's back.
    with torch.cuda.device(logits.device):
        error = _library().sampler_produce(
            _Arguments(*pointers, logits.stride(0), seed, step, rows, vocabulary),
            DTYPES.index(logits.dtype),
            logits.device.index,
            torch.cuda.get_device_properties(logits.device).multi_processor_count,
            torch.cuda.current_stream().cuda_stream,
        )
    if error:
        raise RuntimeError(f"the sampler kernel did not launch: {error.decode()}")
    return draft
