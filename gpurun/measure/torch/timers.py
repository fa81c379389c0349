"""Timing one call: by the host's clock, or by events on the device behind a gate."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, Protocol

import torch

from gpurun.analysis.stats import median
from gpurun.measure.torch.device import heap_end
from gpurun.measure.torch.rejection import Rejected
from gpurun.measure.torch.tracing import busy_us, traced
from gpurun.model.samples import Device, Mode, by_device_clock

Call = Callable[[], Any]
# Bound here, before any variant is loaded.
_cuda: Any = torch.cuda
spin, Event = _cuda._sleep, _cuda.Event
# The public function takes ten times as long to find out which device is meant.
synchronize: Call = getattr(torch._C, "_cuda_synchronize", _cuda.synchronize)
#: The shortest gate, in microseconds. It also has to be long enough to read the clock from.
_GATE = 120.0
_LEAD_IN = 50.0
#: A variant synchronises if the host could not finish with it behind gates of this many growing lengths.
_MISSES = 5
_CALIBRATION_CALLS = 25


@dataclass
class Stopwatch:
    """One variant's samples on one case, and what the timer has learnt about it."""

    #: The last sample. None: it has to be taken again.
    us: float | None = None
    mhz: int | None = None
    #: How long the device went on working after the sample's end.
    late_us: float = 0.0
    gate_us: float = _GATE
    misses: int = 0
    #: Its work is on streams that no gate can hold, so CUPTI times it.
    traced: bool = False
    #: On a CPU, the last call made the heap grow, and so paid for fresh pages.
    grew: bool = False

    @property
    def gated(self) -> bool:
        return self.misses < _MISSES


class Timer(Protocol):
    #: What the timer adds to each sample, and what the least possible work takes without that.
    overhead_us: float
    floor_us: float

    def take(self, call: Call, watch: Stopwatch) -> Any:
        """Make the call, leave the sample in `watch`, and return the call's result."""

    def audit(self, call: Call, watch: Stopwatch, names: list[str]) -> Any:
        """Make the call and list in `names` what it launches. Refuses work that `take` would miss."""


def _flusher(device: Device, mode: Mode) -> Call:
    if mode != "cold":
        return lambda: None
    # Reading leaves the cache full of clean lines. Writing would make the kernel pay for their eviction.
    return torch.ones(device.flush_bytes // 4, dtype=torch.float32, device=device.kind).sum


class HostTimer:
    """Wall time until the device is idle: every mode on a CPU, and `end_to_end` on a GPU."""

    def __init__(self, device: Device, mode: Mode) -> None:
        self._kind = device.kind
        self._flush = _flusher(device, mode)
        self._wait: Call = synchronize if device.kind == "cuda" else lambda: None
        self.overhead_us, watch, times = 0.0, Stopwatch(), []
        for _ in range(5):
            self.take(lambda: None, watch)
            times.append(watch.us or 0.0)
        self.floor_us = median(times)

    def take(self, call: Call, watch: Stopwatch) -> Any:
        self._flush()
        self._wait()
        heap, began = heap_end(), perf_counter_ns()
        result = call()
        self._wait()
        watch.us = (perf_counter_ns() - began) / 1e3
        watch.grew = self._kind == "cpu" and heap_end() > heap
        return result

    def audit(self, call: Call, watch: Stopwatch, names: list[str]) -> Any:
        self._wait()
        with traced(self._kind) as activities:
            result = call()
            self._wait()
        names += [activity.name for activity in activities]
        return result


class DeviceTimer:
    """Two events around the call, queued while a spinning kernel keeps the stream busy.

    The device finds all of the work waiting, so the host's time to launch it is not counted. The gate
    opens by itself and cannot deadlock. It spins for a known count of cycles, which gives the clock.
    """

    def __init__(
        self, device: Device, mode: Mode, floor_us: float | None = None, *, calibrate: bool = True
    ) -> None:
        """`floor_us` is what another process's timer found, which saves starting CUPTI."""
        self._flush = _flusher(device, mode)
        self._mhz = device.clock_mhz or 2000
        self._stream = torch.cuda.current_stream()
        self._gate, self._start, self._end = (Event(enable_timing=True) for _ in range(3))
        self.overhead_us = self.floor_us = 0.0
        self.traces = True
        if calibrate:
            self._calibrate(floor_us)

    def _calibrate(self, floor_us: float | None) -> None:
        """The events' own cost is what they read for a tiny kernel, less what CUPTI reads for it."""
        probe = torch.zeros(1, device="cuda").neg_
        with_probe = self._typical(probe)
        if floor_us is None:
            with traced("cuda") as activities:
                self._typical(probe)
            durations = [one.end - one.start for one in activities if "elementwise" in one.name]
            self.traces = bool(durations)
            floor_us = median(durations) if durations else with_probe - self._typical(lambda: None)
        self.floor_us, self.overhead_us = floor_us, with_probe - floor_us

    def _typical(self, call: Call) -> float:
        call()
        watch, times = Stopwatch(), list[float]()
        while len(times) < _CALIBRATION_CALLS:
            self.take(call, watch)
            times += [watch.us] if watch.us is not None else []
        return median(times)

    def _read_clock(self, cycles: int, prompt: bool, watch: Stopwatch) -> None:
        mhz = round(cycles / max(1.0, 1e3 * self._gate.elapsed_time(self._start) - self.overhead_us))
        # If the host was late with the gate, the reading includes the wait and is only a lower bound.
        watch.mhz = mhz if prompt else max(mhz, watch.mhz or 0)

    def take(self, call: Call, watch: Stopwatch) -> Any:
        return (self._trace if watch.traced else self._between_events)(call, watch)

    def _trace(self, call: Call, watch: Stopwatch) -> Any:
        """The time for which the call's work ran. The gaps in it are the host's, since there is no gate."""
        ungated = Stopwatch(mhz=watch.mhz, misses=_MISSES)
        with traced("cuda") as activities:
            result = self._between_events(call, ungated)
        spins = [at for at, activity in enumerate(activities) if "spin_kernel" in activity.name]
        watch.traced, watch.mhz, watch.late_us = len(spins) > 1, ungated.mhz, 0.0
        watch.us = busy_us(activities[spins[1] + 1 :]) + self.overhead_us if watch.traced else None
        return result

    def _between_events(self, call: Call, watch: Stopwatch) -> Any:
        cycles = int((watch.gate_us if watch.gated else _GATE) * self._mhz)
        self._flush()
        # Without work ahead of it, the first event would also count the gate's launch.
        spin(int(_LEAD_IN * self._mhz))
        self._gate.record(self._stream)
        spin(cycles)
        self._start.record(self._stream)
        prompt = not self._gate.query()
        if not watch.gated:
            synchronize()
            self._read_clock(cycles, prompt, watch)
            self._start.record(self._stream)
        began = perf_counter_ns()
        result = call()
        self._end.record(self._stream)
        held = not self._start.query()
        host_us = (perf_counter_ns() - began) / 1e3
        self._end.synchronize()
        ended = perf_counter_ns()
        synchronize()
        watch.late_us = (perf_counter_ns() - ended) / 1e3
        if watch.gated:
            self._read_clock(cycles, prompt, watch)
        watch.us = 1e3 * self._start.elapsed_time(self._end)
        if watch.gated and held:
            watch.misses, watch.gate_us = 0, max(_GATE, 2 * host_us, watch.gate_us / 2)
        elif watch.gated:
            watch.us, watch.misses = None, watch.misses + 1
            watch.gate_us = min(2.5 * max(watch.gate_us, host_us), 1e6)
        return result

    def audit(self, call: Call, watch: Stopwatch, names: list[str]) -> Any:
        synchronize()
        with traced("cuda") as activities:
            spin(int((2000 + 3 * watch.gate_us * watch.gated) * self._mhz))
            result = call()
            spin(1)
            synchronize()
        if len(activities) < 2 or not all("spin_kernel" in activities[i].name for i in (0, -1)):
            return result
        gate, *work, last = activities
        names += [activity.name for activity in work]
        for activity in work:
            if (watch.gated and activity.start < gate.end - 5) or activity.end > last.start + 5:
                raise escaped(f"{activity.name} runs")
        return result


def escaped(what: str) -> Rejected:
    return Rejected(
        "stream",
        f"{what} on another stream, outside the timed span; make that stream wait for the current one "
        "before the work, and the current one wait for it afterwards",
    )


def make_timer(device: Device, mode: Mode, floor_us: float | None = None) -> Timer:
    if by_device_clock(mode, gpu=device.kind == "cuda"):
        return DeviceTimer(device, mode, floor_us)
    return HostTimer(device, mode)
