import os
import platform
import subprocess
import sys
import time

import pytest
import torch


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
        import resource, torch

        def inputs(device):
            return torch.randn(1001)

        def reference(x):
            return x * 2

        def roomy(x):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            blocks = [b"x" * (30 << 20) for _ in range(4)]
            print("faults", resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
            return x * 2
        """,
    )
    functions = {"inputs": "k.py:inputs", "reference": "k.py:reference"}
    ended = phases.run("benchmark", {"roomy": "k.py:roomy"}, baseline="roomy", processes=2, **functions)
    faults = sorted(int(line.split()[1]) for line in ended.log.splitlines() if line.startswith("faults"))
    assert ended.code == 0 and faults[len(faults) // 2] < faults[-1] / 10
