"""What runs in a cell beside the untrusted code, which can replace any of it. Nothing relies on it."""

from __future__ import annotations

import gc
import json
import os
import pickle
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter_ns
from typing import Any

import torch

from gpurun.measure.sandbox import sharing
from gpurun.measure.sandbox.channel import Channel, close_all
from gpurun.measure.sandbox.parcels import OPEN, Arguments, unpack
from gpurun.measure.sandbox.returns import describe
from gpurun.measure.torch.arguments import seed_torch
from gpurun.measure.torch.device import keep_freed_memory
from gpurun.measure.torch.global_state import read_settings, restore_settings
from gpurun.measure.torch.guards import Banded, banded_allocations
from gpurun.measure.torch.loading import LoadError, explain, show_traceback
from gpurun.measure.torch.memory import over
from gpurun.measure.torch.nests import tensors_in
from gpurun.measure.torch.rejection import Rejected
from gpurun.measure.torch.timers import DeviceTimer, HostTimer, Stopwatch, Timer
from gpurun.model.kinds import part
from gpurun.model.samples import Cause, Device, Mode, by_device_clock

Reply = dict[str, Any]
#: A parcel's pickle, where its slot starts, and the seed for the call.
Staged = tuple[bytes, int, int]
_cuda: Any = torch.cuda
_WAIT_UNTIL_EQUAL = 1
_NO_MEMORY = re.compile("out of memory|allocate memory|ALLOC_FAILED|bad_alloc")


def serve(channel: Channel) -> None:
    inmate = Inmate(channel)
    while True:
        try:
            data, inmate.files = channel.receive()
        except EOFError:
            return
        order = "load"
        try:
            order, arguments = pickle.loads(data)
            inmate.reply(getattr(inmate, order)(*arguments) or {})
        except (Exception, SystemExit) as error:
            inmate.reply(inmate.confess(error, loading=order in ("load", "build")))
        close_all(inmate.files)


class Inmate:
    """Each public method is an order."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._kind = channel, "cpu"
        self.files: list[int] = []
        self._sending: list[int] = []
        self._functions: dict[int, Callable[..., Any]] = {}
        self._watches: dict[int, Stopwatch] = {}
        self._timers: dict[Mode, Timer] = {}
        self._pool: sharing.Pool | None = None
        self._window = torch.empty(0)
        self._windows: dict[int, torch.Tensor] = {}
        self._calls = Counter[int]()
        #: The last lone call's results that can be differentiated.
        self._graph: list[torch.Tensor] = []
        self._staged: list[Arguments] = []
        self._results: list[Any] = []

    def reply(self, reply: Reply) -> None:
        files, self._sending = self._sending, []
        self._channel.send(json.dumps(reply).encode(), files)
        close_all(files)

    def confess(self, error: BaseException, *, loading: bool) -> Reply:
        if isinstance(error, Rejected):
            return {"cause": error.cause, "reason": error.reason}
        show_traceback(error)
        cause: Cause = "load" if loading else "error"
        reason = error.message if isinstance(error, LoadError) else f"it raised {explain(error)}"
        if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or _NO_MEMORY.search(reason):
            cause = "memory"
        elif "Error building extension" in reason or "CompilationError" in reason:
            first = re.search(r"[^/\n]*\berror\b[^\n]*", str(error).partition("\n")[2])
            cause, reason = "compile", f"it does not compile: {first[0]}" if first else reason
        try:
            self._wait()
        except RuntimeError:
            # After a fault on the device, such as an illegal address, every CUDA call of the process fails.
            cause = "crash"
        return {"cause": cause, "reason": reason}

    def _wait(self) -> None:
        if self._pool:
            _cuda.synchronize()

    def open(self, device: Device) -> None:
        self._device, self._kind = device, device.kind
        restore_settings(device.settings)
        if device.kind == "cuda":
            torch.zeros(1, device="cuda")
            self._pool = sharing.Pool()
        else:
            keep_freed_memory()

    def build(self, maker: str, *arguments: Any) -> None:
        """Load it only so that what it compiles is there for the next cell."""
        os.nice(10)
        part(maker)(*arguments)

    def load(self, handle: int, maker: str, *arguments: Any) -> Reply:
        """`maker` is a function of gpurun's that returns the function to call."""
        self._functions[handle] = part(maker)(*arguments)
        return self._settings()

    def _settings(self) -> Reply:
        now, before = read_settings(), self._device.settings
        return {"settings": {name: value for name, value in now.items() if value != before.get(name, value)}}

    def attach(self, number: int, size: int) -> None:
        """Go over to a window. The earlier ones stay, since a captured graph may use them."""
        if number not in self._windows:
            self._windows[number] = sharing.attach(self.files[0], size, self._kind)
        self._window = self._windows[number]

    def forget(self, everything: bool) -> None:
        """Free what a case took."""
        self._window, self._staged, self._results, self._watches = torch.empty(0), [], [], {}
        self._windows.clear()
        self._calls.clear()
        self._graph = []
        if everything:
            self._functions.clear()
            restore_settings(self._device.settings)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        gc.collect()
        if self._pool:
            self._pool.empty()

    def _stage(self, staged: Sequence[Staged]) -> None:
        self._results, self._graph, self._seed = [], [], staged[0][2]
        self._staged = [unpack(pickled, self._window[start:]) for pickled, start, _ in staged]

    def _call(self, handle: int, arguments: Arguments) -> Any:
        seed_torch(self._seed, self._kind)
        return self._functions[handle](*arguments[0], **arguments[1])

    def set_up(self, handle: int, staged: Staged, new: int) -> Reply:
        self._stage([staged])
        self._functions[new] = function = self._call(handle, self._staged[0])
        self._wait()
        if not callable(function):
            raise Rejected(
                "error", f"`setup` has to return the function to call, not a {type(function).__name__}"
            )
        return self._settings()

    def call(self, handle: int, staged: Staged) -> Reply:
        """The first two are on torch's own allocator, to compile, tune and capture as it would anywhere."""
        self._stage([staged])
        if self._pool:
            _cuda.reset_peak_memory_stats()
        held = _cuda.memory_allocated() if self._pool else 0
        self._calls[handle] += 1
        first = self._calls[handle] <= 2
        guard: AbstractContextManager[list[Banded]]
        guard = banded_allocations() if self._calls[handle] == 2 else nullcontext([])
        with nullcontext() if first else self._pooled(), guard as made:
            result = self._call(handle, self._staged[0])
        self._wait()
        if where := next(filter(None, (banded.breach() for banded in made)), None):
            raise Rejected("out_of_bounds", f"it wrote {where} a tensor that it allocated")
        attached = [one.requires_grad for one in tensors_in(result)]
        self._graph = [one for one in tensors_in(result) if one.requires_grad]
        peak = _cuda.max_memory_allocated() - held if self._pool else 0
        described = self._lone(result)
        del result, made
        if self._pool and first:
            _cuda.empty_cache()
        return {**described, **self._settings(), "peak": peak, "attached": attached}

    def pull(self, incoming: Sequence[torch.Tensor]) -> Reply:
        """The gradients of the last call's arguments, from those of its results."""
        sources = [one for one in tensors_in(self._staged[0]) if one.requires_grad]
        return self._lone(torch.autograd.grad(self._graph, sources, incoming, allow_unused=True))

    def _lone(self, result: Any) -> Reply:
        with self._pooled():
            described = self._described([result])
        self._wait()
        return described

    def _pooled(self) -> AbstractContextManager[None]:
        return self._pool.in_use() if self._pool else nullcontext()

    def stage(self, handle: int, staged: Sequence[Staged], gated: bool) -> Reply:
        """Make ready for calls whose inputs are not there yet. If `gated`, queue them all on the GPU."""
        self._stage(staged)
        self._handle = handle
        if not gated:
            return {}
        stream = _cuda.current_stream().cuda_stream
        sharing.driver("cuStreamWaitValue32_v2", stream, self._window.data_ptr(), OPEN, _WAIT_UNTIL_EQUAL)
        described, elapsed = self._launch()
        self.reply(described)
        return {"us": elapsed()}

    def go(self) -> Reply:
        described, elapsed = self._launch()
        return {**described, "us": elapsed()}

    def _launch(self) -> tuple[Reply, Callable[[], float]]:
        """Make the staged calls. The function returned waits for them, and gives their microseconds."""
        events = [_cuda.Event(enable_timing=True) for _ in range(2 if self._pool else 0)]
        with self._pooled():
            began = perf_counter_ns()
            if events:
                events[0].record()
            results = [self._call(self._handle, arguments) for arguments in self._staged]
            if events:
                events[1].record()
            ended = perf_counter_ns()
            described = self._described(results)

        def elapsed() -> float:
            self._wait()
            return 1e3 * float(events[0].elapsed_time(events[1])) if events else (ended - began) / 1e3

        return {**described, "describing_us": (perf_counter_ns() - ended) / 1e3}, elapsed

    def sample(self, handle: int, mode: Mode) -> Reply:
        """Time one call on the first slot."""
        self._results, watch = [], self._watches.setdefault(handle, Stopwatch())
        if mode not in self._timers:
            on_device = by_device_clock(mode, gpu=self._pool is not None)
            self._timers[mode] = (
                DeviceTimer(self._device, mode, calibrate=False)
                if on_device
                else HostTimer(self._device, mode)
            )
        function, (args, keywords) = self._functions[handle], self._staged[0]
        watch.us = None
        with self._pooled():
            while watch.us is None:
                if mode != "cold":
                    function(*args, **keywords)
                self._timers[mode].take(lambda: function(*args, **keywords), watch)
        return {"us": watch.us, "mhz": watch.mhz or 0, "late_us": watch.late_us, "gated": watch.gated}

    def _described(self, results: Sequence[Any]) -> Reply:
        calls, shared = [], list[Any]()
        for result in results:
            tensors: list[torch.Tensor] = []
            tree = describe(result, tensors)
            calls.append([tree, [self._view(tensor, shared) for tensor in tensors]])
        return {"calls": calls, "shared": shared}

    def _view(self, tensor: torch.Tensor, shared: list[Any]) -> list[Any]:
        """The fields of a `View`. What it names is kept until the next order."""
        storage = tensor.untyped_storage()
        place, start, size = "host", storage.data_ptr(), storage.nbytes()
        if tensor.device.type not in ("cpu", self._kind):
            raise Rejected("type", f"it returned a tensor on {tensor.device}")
        if tensor.device.type == self._kind and 0 <= start - self._window.data_ptr() < len(self._window):
            place, start = "window", start - self._window.data_ptr()
        elif tensor.is_cuda and not size:
            place, start = "window", 0
        elif tensor.is_cuda and self._pool:
            if not self._pool.holding(start):
                storage = over(storage, torch.uint8).clone().untyped_storage()
                start = storage.data_ptr()
            if not (mapping := self._pool.holding(start)):
                raise Rejected("type", "its result lies in memory that cannot be shared with the judge")
            if mapping.number is None:
                mapping.number = os.urandom(8).hex()
                shared.append([mapping.number, mapping.size])
                self._sending.append(mapping.export())
            place, start = mapping.number, start - mapping.address
        self._results.append(storage)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return [place, start, size, dtype, tensor.storage_offset(), tensor.shape, tensor.stride()]


def idle(*args: Any, **keywords: Any) -> torch.Tensor:
    """The least that a call can do, by which the cost of everything around it is found."""
    return torch.zeros(1, device="cuda" if _cuda.is_initialized() else "cpu")
