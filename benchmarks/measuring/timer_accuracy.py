"""gpurun's medians against the kernels' durations in CUPTI, beside do_bench. Needs a GPU and Triton.

    python benchmarks/measuring/timer_accuracy.py

Exits 1 unless every median is within 0.5 us or 1% of CUPTI's in the same regime. CUPTI is read here, in
another process and by a loop that shares no code with the timer.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable

import subjects
import torch
from phases import first_gpu, run_phase
from triton.testing import do_bench

from gpurun.core.phase import Measure, Variant

SIZES = {
    "spin": [2_000, 10_000, 100_000, 1_000_000],
    "scale": [8, 512, 8192, 32768],
    "softmax": [8, 1024, 8192],
    "sum": [2048],
    "matmul": [512, 2048, 4096],
}
CASES = [{"kernel": kernel, "size": size} for kernel, sizes in SIZES.items() for size in sizes]
CALLS = 60


def cupti_us(kernel: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, mode: str) -> float:
    """The median from a call's first kernel's start to its last one's end, with an idle gap before it."""
    sweep = torch.ones(3 * torch.cuda.get_device_properties(0).L2_cache_size // 4, device="cuda")
    original = x.clone()
    kernel(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            kernel(x).fill_(0)
            x.copy_(original)
            if mode == "cold":
                sweep.sum()
            torch.cuda.synchronize()
            sweep[:1].cos()
            torch.cuda._sleep(600_000)
            kernel(x)
            sweep[:1].sin()
            torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    firsts = [i + 2 for i, event in enumerate(events) if "cos_kernel" in event.name]
    lasts = [i - 1 for i, event in enumerate(events) if "sin_kernel" in event.name.replace("spin", "")]
    spans = zip(firsts, lasts, strict=True)
    return float(statistics.median(events[j].time_range.end - events[i].time_range.start for i, j in spans))


def main() -> int:
    if not first_gpu():
        sys.exit("this benchmark needs an NVIDIA GPU")
    ours = {}
    for mode in ("cold", "warm"):
        measure = Measure(
            variants={"kernel": Variant(setup="subjects.py:kernel_for")},
            inputs="subjects.py:inputs",
            check="subjects.py:accept",
            cases=CASES,
            mode=mode,
            processes=2,
            budget=2.0,
        )
        metrics = run_phase("benchmark", measure)
        if not metrics["passed"]:
            sys.exit(metrics["reason"])
        ours[mode] = [row["results"]["kernel"]["median_us"] for row in metrics["cases"]]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians in us\n")
    print(
        "| Kernel | CUPTI, cold | gpurun, cold | do_bench | CUPTI, warm | gpurun, warm |\n" + "|---" * 6 + "|"
    )
    misses = 0
    for i, case in enumerate(CASES):
        x = subjects.inputs("cuda", **case)
        kernel = subjects.kernel_for(x, **case)
        cells = []
        for mode in ours:
            truth = cupti_us(kernel, x, mode)
            missed = abs(ours[mode][i] - truth) > max(0.5, 0.01 * truth)
            misses += missed
            cells += [f"{truth:.2f}", f"{ours[mode][i]:.2f}{' (off)' * missed}"]
        cells.insert(2, f"{1e3 * do_bench(lambda: kernel(x), rep=30, return_mode='median'):.2f}")  # noqa: B023
        print(f"| {case['kernel']} {case['size']} | {' | '.join(cells)} |")
    print(f"\n{2 * len(CASES) - misses} of {2 * len(CASES)} are within 0.5 us or 1% of CUPTI.")
    return misses > 0


if __name__ == "__main__":
    sys.exit(main())
