import hashlib
import itertools
import os
import platform
import subprocess
import sys
import threading
import time

import pytest
import torch

from gpurun.measure.timing.bench import evening_out
from gpurun.measure.timing.usage import between_steps
from gpurun.measure.torch.cores import let_threads_rest


def randn(device, size=1001):
    return torch.randn(size, device=device)


def double(x):
    return x * 2


def slow(x):
    time.sleep(0.002)
    return x * 2


def test_rounds_are_in_random_order_on_changing_values(measure):
    calls = []

    def recording(name):
        return lambda x: calls.append((name, float(x[0]))) or x * 2

    variants = {name: recording(name) for name in "abc"}
    metrics = measure(variants, inputs=randn, reference=double, kind="benchmark", mode="cold", share=1.0)
    order = "".join(name for name, _ in calls[20:-20])
    assert all(pair in order for pair in ("bc", "cb", "ab", "ba"))
    assert len({value for _, value in calls}) > 3
    (row,) = metrics["cases"]
    assert row["control"]["speedup"] > 0
    assert {result["samples"] for result in row["results"].values()} == {row["rounds"]}


def test_a_slow_variant_gets_few_rounds_and_a_stated_budget_more(measure):
    def rounds(**settings):
        metrics = measure({"slow": slow}, inputs=randn, reference=double, kind="benchmark", **settings)
        return metrics["cases"][0]["rounds"]

    assert rounds(share=0.001) == 4
    assert 4 < rounds(share=1.0, budget=1.0) < 130


def test_bytes_default_to_inputs_and_outputs_and_a_spec_can_state_them(measure):
    settings = {"inputs": randn, "reference": lambda x: x.sum(), "kind": "benchmark", "cases": {"size": 1001}}
    (row,) = measure({"sum": torch.sum}, **settings)["cases"]
    assert (row["bytes"], row["flops"], row["results"]["sum"]["tflops"]) == (4008, None, None)
    assert row["results"]["sum"]["kernels"] == ["aten::sum"]
    (row,) = measure({"sum": torch.sum}, bytes="case.size * 8", flops=1e12, **settings)["cases"]
    assert (row["bytes"], row["limit"]["way"]) == (8008, "matrix product")
    assert row["results"]["sum"]["flags"] == ["beyond_limit"]


def test_inputs_of_one_value_are_pointed_out(measure):
    metrics = measure(
        {"v": torch.exp}, inputs=lambda device: torch.zeros(9), reference=torch.exp, kind="benchmark"
    )
    assert any("hold a single value" in warning for warning in metrics["warnings"])


def test_with_a_check_only_variants_that_pass_it_are_timed(measure):
    def check(variant, device):
        assert variant(torch.ones(1)) == 2

    metrics = measure({"right": double, "wrong": torch.neg}, inputs=randn, check=check, kind="benchmark")
    (row,) = metrics["cases"]
    assert (list(row["results"]), list(row["failed"])) == (["right"], ["wrong"])
    assert any("timed outputs go unchecked" in warning for warning in metrics["warnings"])


def test_without_its_baseline_a_variant_has_a_time_and_no_verdict(measure):
    metrics = measure({"wrong": torch.neg, "right": double}, inputs=randn, reference=double, kind="benchmark")
    result = metrics["cases"][0]["results"]["right"]
    assert result["median_us"] > 0
    assert (result["speedup"], result["verdict"]) == (None, "inconclusive")


@pytest.mark.gpu
def test_device_time_leaves_out_the_host_and_end_to_end_counts_it(measure):
    def medians(mode):
        settings = {"inputs": randn, "reference": double, "kind": "benchmark", "device": "cuda"}
        results = measure({"plain": double, "slow": slow}, mode=mode, **settings)["cases"][0]["results"]
        return [result["median_us"] for result in results.values()]

    plain, delayed = medians("warm")
    assert 0.5 < plain < 10 and 0.5 < delayed < 10
    assert medians("end_to_end")[1] > 2000


@pytest.mark.gpu
def test_graphs_and_joined_streams_are_counted_in_full(measure):
    def graph(x, size):
        recorded = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recorded):
            y = x * 2
        return lambda x: recorded.replay() or y

    def joined(x, size):
        side = torch.cuda.Stream()

        def call(x):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = x * 2
            torch.cuda.current_stream().wait_stream(side)
            return y

        return call

    variants = {"plain": double, "graph": {"setup": graph}, "joined": {"setup": joined}}
    settings = {"kind": "benchmark", "device": "cuda", "mode": "cold", "cases": {"size": 1 << 26}}
    metrics = measure(variants, inputs=randn, reference=double, **settings)
    assert metrics["passed"], metrics["reason"]
    for result in metrics["cases"][0]["results"].values():
        assert 0.9 < result["speedup"] < 1.05 and 0.8 < result["of_limit"] < 1.1
        assert "beyond_limit" not in result["flags"]


@pytest.mark.gpu
def test_cold_mode_empties_the_cache_and_does_not_count_that(measure):
    def median(mode):
        size = torch.cuda.get_device_properties(0).L2_cache_size // 32
        settings = {"kind": "benchmark", "device": "cuda", "cases": {"size": size}}
        metrics = measure({"v": double}, inputs=randn, reference=double, mode=mode, **settings)
        return metrics["cases"][0]["results"]["v"]["median_us"]

    assert 1.1 < median("cold") / median("warm") < 5


@pytest.mark.gpu
def test_torch_compile_with_its_own_graphs(measure):
    variants = {
        "plain": double,
        "graphed": {"setup": lambda x: torch.compile(double, mode="reduce-overhead")},
    }
    metrics = measure(variants, inputs=randn, reference=double, kind="benchmark", device="cuda")
    assert metrics["passed"], metrics["reason"]
    assert "synchronises" not in metrics["cases"][0]["results"]["graphed"]["flags"]


def test_a_variant_may_return_a_view_of_its_argument(measure):
    def tail(x):
        return x[1:]

    assert measure({"view": tail}, inputs=randn, reference=tail, kind="benchmark", mode="warm")["passed"]


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")
def test_sharing_a_core_with_other_work_is_noticed(measure):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
    try:
        metrics = measure(
            {"v": double}, inputs=randn, reference=double, kind="benchmark", share=1.0, budget=1.0
        )
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)
    assert any("waiting for a core" in warning for warning in metrics["warnings"])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_on_a_cpu_a_call_reuses_the_pages_that_the_last_one_freed(phases):
    phases.write(
        "k.py",
        """
        import os, resource, torch

        def inputs(device):
            return torch.randn(1001)

        def reference(x):
            return x * 2

        def roomy(x):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            blocks = [b"x" * (30 << 20) for _ in range(4)]
            os.write(1, b"faults %d\\n" % (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before))
            return x * 2
        """,
    )
    functions = {"inputs": "k.py:inputs", "reference": "k.py:reference"}
    ended = phases.run("benchmark", {"roomy": "k.py:roomy"}, baseline="roomy", processes=2, **functions)
    faults = sorted(int(line.split()[1]) for line in ended.log.splitlines() if line.startswith("faults"))
    assert ended.code == 0 and faults[len(faults) // 2] < faults[-1] / 10


def test_flops_are_counted_from_the_reference_or_no_share_of_the_limit_is_given(measure, device):
    def row(reference, **settings):
        inputs = lambda device: torch.randn(1, 2, 128, 64, device=device)  # noqa: E731
        settings |= {"inputs": inputs, "reference": reference, "kind": "benchmark", "device": device}
        metrics = measure({"v": reference}, energy=False, **settings)
        return metrics["cases"][0], metrics["warnings"]

    product, _ = row(lambda x: (x @ x.mT).relu().sqrt())
    assert (product["flops"], product["flops_counted"]) == (2 * 2 * 128 * 128 * 64, True)
    assert product["limit"]["tflops"] > 0 and product["results"]["v"]["tflops"] > 0
    attention, _ = row(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    assert attention["flops"] == 2 * product["flops"]
    unknown, warnings = row(torch.fft.rfft)
    assert (unknown["flops"], unknown["results"]["v"]["of_limit"]) == (None, None)
    assert any("cannot be counted (aten._fft_r2c)" in warning for warning in warnings)
    assert row(torch.fft.rfft, bytes=1e5)[0]["results"]["v"]["of_limit"] > 0


def test_each_result_has_its_peak_memory(measure, device):
    variants = {"lean": lambda x: x + x, "roomy": lambda x: torch.stack([x, x]).sum(0)}
    settings = {"kind": "benchmark", "device": device, "cases": {"size": 1024}}
    results = measure(variants, inputs=randn, reference=double, **settings)["cases"][0]["results"]
    assert [(one["peak_bytes"], one["energy_uj"]) for one in results.values()] == [
        (4096, None),
        (12288, None),
    ]


@pytest.mark.gpu
def test_a_kernel_that_keeps_the_card_busy_has_an_energy(measure):
    settings = {"kind": "benchmark", "device": "cuda", "mode": "cold", "cases": {"size": 1 << 26}}
    result = measure({"v": double}, inputs=randn, reference=double, **settings)["cases"][0]["results"]["v"]
    assert 30 < result["energy_uj"] / result["median_us"] < 1500


def test_energy_is_read_between_two_steps_of_the_counter():
    steps = [1000 + 5 * step for step in range(100)]
    began = time.perf_counter()
    joules, seconds = between_steps(
        lambda: steps[int((time.perf_counter() - began) / 0.05)], threading.Event()
    )
    assert seconds >= 0.19 and joules / seconds == pytest.approx(0.1, rel=0.3)


@pytest.mark.slow
def test_a_slow_reference_is_not_run_again_by_later_processes(phases):
    phases.write(
        "k.py",
        """
        import os, time, torch

        def inputs(device):
            return torch.randn(1001)

        def reference(x):
            os.write(1, b"reference in %d\\n" % os.getpid())
            time.sleep(0.5 * (x.dtype == torch.float64))
            return x * 2

        def mine(x):
            return x + x

        def wrong_later(x):
            with open("pids", "a+") as file:
                print(os.getpid(), file=file)
                file.seek(0)
                return x * (1 + len(set(file)))
        """,
    )
    functions = {"inputs": "k.py:inputs", "reference": "k.py:reference", "baseline": "mine", "mode": "warm"}
    variants = {name: f"k.py:{name}" for name in ("mine", "wrong_later")}
    ended = phases.run("benchmark", variants, processes=3, budget=0.001, **functions)
    assert len({line for line in ended.log.splitlines() if line.startswith("reference in")}) == 1
    assert (ended.metrics["processes"], ended.metrics["variants"]["wrong_later"]["cause"]) == (3, "value")


def test_torchs_generic_kernels_are_told_apart_by_what_they_apply():
    from gpurun.measure.torch.tracing import _short

    gelu = "at::native::GeluCUDAKernelImpl(at::TensorIteratorBase&, at::native::GeluType)::{lambda()#2}"
    add = "at::native::gpu_kernel_impl_nocast<at::native::CUDAFunctor_add<float> >(at::TensorIteratorBase&)"
    assert _short(f"void at::native::k<4, {gelu}>(int)") == "at::native::k<GeluCUDAKernelImpl, GeluType>"
    assert _short(f"void at::native::k<128, 2, {add}>(int)") == "at::native::k<CUDAFunctor_add>"
    assert _short("void (anonymous namespace)::mine<float, 4>(float*)") == "mine"


def test_a_sample_that_made_the_heap_grow_is_taken_again(measure, monkeypatch):
    from gpurun.measure.torch import timers

    calls, ends = itertools.count(), [0]

    def growing(x):
        if next(calls) % 3:
            ends[0] += 1
            time.sleep(0.02)
        return x * 2

    def leaking(x):
        ends[0] += 1
        return x * 2

    monkeypatch.setattr(timers, "heap_end", lambda: ends[0])
    variants = {"leaking": leaking, "growing": growing}
    (row,) = measure(variants, inputs=randn, reference=double, kind="benchmark", mode="cold")["cases"]
    assert row["results"]["growing"]["q3_us"] < 10_000 and row["results"]["leaking"]["samples"] >= 4


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_heap_grows_for_fresh_memory_and_not_for_reused():
    script = """
from gpurun.measure.torch.device import heap_end, keep_freed_memory
keep_freed_memory()
for _ in range(2):
    before = heap_end()
    bytearray(30 << 20)
    print(heap_end() > before)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "False"]


@pytest.mark.parametrize(
    ("names", "repeated"),
    [
        ("a b a", ""),
        ("a b a@ b@ b", "b@"),
        ("a b c a@ a", "a@ a@ a@"),
        ("a b@ c@ a@ a", "a"),
        ("", ""),
    ],
)
def test_each_revision_makes_as_many_calls_in_a_round(names, repeated):
    names = names.replace("@", "@0123456789").split()
    assert [names[at] for at in evening_out(names)] == repeated.replace("@", "@0123456789").split()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_waiting_for_threads_to_rest_gives_up_on_one_that_never_does():
    done = threading.Event()

    def restless():
        while not done.is_set():
            hashlib.pbkdf2_hmac("sha256", b"a", b"b", 3_000_000)

    (thread := threading.Thread(target=restless)).start()
    time.sleep(0.02)
    try:
        assert not let_threads_rest()
    finally:
        done.set()
        thread.join()
    assert any(let_threads_rest() for _ in range(10))
