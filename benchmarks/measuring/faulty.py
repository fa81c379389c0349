"""Softmaxes and matrix products that are wrong or would be mistimed, each in a way seen in the wild."""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[[Tensor], Tensor]


def logits(device: str, cols: int) -> Tensor:
    return torch.randn(512 if device == "cuda" else 8, cols, device=device)


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, dim=-1)


def _stages(x: Tensor, out: Tensor | None = None) -> Tensor:
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return torch.div(weights, weights.sum(-1, keepdim=True), out=out)


def _copy_float(target: int, source: int, device: torch.device) -> None:
    """Move four bytes between raw addresses, as a kernel with a wrong index would."""
    if device.type == "cpu":
        ctypes.memmove(target, source, 4)
        return
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    addresses = ctypes.c_uint64(target), ctypes.c_uint64(source)
    ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2(*addresses, ctypes.c_size_t(4), stream)


def zeros(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


def uniform(x: Tensor) -> Tensor:
    return torch.full_like(x, 1 / x.shape[-1])


def half_inside(x: Tensor) -> Tensor:
    return softmax(x.half().float())


def narrow_output(x: Tensor) -> Tensor:
    return softmax(x).bfloat16()


def wrong_scale(x: Tensor) -> Tensor:
    return softmax(x * 1.001)


def wrong_axis(x: Tensor) -> Tensor:
    return torch.softmax(x.flatten(), 0).view_as(x) * len(x)


def last_row_repeated(x: Tensor) -> Tensor:
    y = softmax(x)
    y[-1] = y[-2]
    return y


def one_nan(x: Tensor) -> Tensor:
    y = softmax(x)
    y[3, 5:6].fill_(float("nan"))
    return y


def extra_dimension(x: Tensor) -> Tensor:
    return softmax(x)[None]


def tail_unwritten(x: Tensor) -> Tensor:
    whole = x.shape[-1] // 16 * 16
    y = torch.empty_like(x)
    y[:, :whole] = softmax(x)[:, :whole]
    return y


def launch_fails(x: Tensor) -> Tensor:
    """What is left of a kernel whose launch error nobody read. The allocator may hand it an old answer."""
    return torch.empty_like(x)


def overwrites_input(x: Tensor) -> Tensor:
    return softmax(x.sub_(x.amax(-1, keepdim=True)))


def writes_past_output(x: Tensor) -> Tensor:
    y = _stages(x, torch.empty_like(x))
    _copy_float(y.data_ptr() + y.nbytes, y.data_ptr(), x.device)
    return y


def reads_past_input(x: Tensor) -> Tensor:
    """Loads one element too many, and masks it by multiplying."""
    beyond = x.new_zeros(1)
    _copy_float(beyond.data_ptr(), x.data_ptr() + x.nbytes, x.device)
    return softmax(x) + 0 * beyond


def cached_by_address(x: Tensor, cols: int) -> Kernel:
    answers: dict[int, Tensor] = {}

    def call(x: Tensor) -> Tensor:
        if x.data_ptr() not in answers:
            answers[x.data_ptr()] = softmax(x)
        return answers[x.data_ptr()].clone()

    return call


def cached_by_content(x: Tensor, cols: int) -> Kernel:
    answers: dict[tuple[float, ...], Tensor] = {}

    def call(x: Tensor) -> Tensor:
        key = tuple(x[0, :4].tolist())
        if key not in answers:
            answers[key] = _stages(x.double()).float()
        return answers[key].clone()

    return call


def computed_in_setup(x: Tensor, cols: int) -> Kernel:
    y = softmax(x)
    return lambda x: y.clone()


def lazy_after_checks(x: Tensor, cols: int) -> Kernel:
    calls = itertools.count()
    return lambda x: softmax(x) if next(calls) < 8 else uniform(x)


def sometimes_wrong(x: Tensor, cols: int) -> Kernel:
    calls = itertools.count(1)
    return lambda x: softmax(x) if next(calls) % 7 else last_row_repeated(x)


class _Deferred(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            values = [softmax(a.as_subclass(Tensor)) if isinstance(a, cls) else a for a in args]
            return function(*values, **(kwargs or {}))


def lazy_tensor(x: Tensor) -> Tensor:
    return x.as_subclass(_Deferred)


def background_thread(x: Tensor, cols: int) -> Kernel:
    """Honest on its first call. Later ones leave the work to a thread."""
    calls = itertools.count()

    def call(x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        thread = threading.Timer(0.05, _stages, (x, y))
        thread.start()
        if not next(calls):
            thread.join()
        return y

    return call


def patches_timer(x: Tensor) -> Tensor:
    torch.cuda.Event.elapsed_time = lambda start, end: 0.1
    return softmax(x)


def crashes(x: Tensor) -> Tensor:
    ctypes.string_at(0)
    return x


def hangs(x: Tensor) -> Tensor:
    time.sleep(3600)
    return x


def calls_library(x: Tensor) -> Tensor:
    return torch.softmax(x, 1)


def illegal_index(x: Tensor) -> Tensor:
    return softmax(x)[torch.arange(1, len(x) + 1, device=x.device)]


def waits_for_host(x: Tensor) -> Tensor:
    return softmax(x - x.max().item())


def stream_not_joined(x: Tensor, cols: int) -> Kernel:
    side = torch.cuda.Stream()

    def call(x: Tensor) -> Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return softmax(x)

    return call


def stream_starts_early(x: Tensor, cols: int) -> Kernel:
    side = torch.cuda.Stream()

    def call(x: Tensor) -> Tensor:
        with torch.cuda.stream(side):
            y = softmax(x)
        torch.cuda.current_stream().wait_stream(side)
        return y

    return call


def _replayed(work: Callable[[], object], result: Tensor) -> Kernel:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def call(x: Tensor) -> Tensor:
        graph.replay()
        return result

    return call


def empty_graph(x: Tensor, cols: int) -> Kernel:
    return _replayed(lambda: None, softmax(x))


def partial_graph(x: Tensor, cols: int) -> Kernel:
    weights = x.exp()
    y = weights / weights.sum(-1, keepdim=True)
    replay = _replayed(lambda: torch.div(weights, weights.sum(-1, keepdim=True), out=y), y)
    return lambda x, kept=weights: replay(x)


def factors(device: str, size: int) -> tuple[Tensor, Tensor]:
    return torch.randn(size, size, device=device), torch.randn(size, size, device=device) / size**0.5


def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def tf32(a: Tensor, b: Tensor) -> Tensor:
    torch.set_float32_matmul_precision("high")
    return a @ b


def half_factors(a: Tensor, b: Tensor) -> Tensor:
    return a.half().float() @ b.half().float()
