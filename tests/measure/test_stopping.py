"""The stopping rule, on simulated processes that go through the real schedule."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from gpurun.analysis.benchmark import summarise, summarise_case
from gpurun.analysis.stats import student
from gpurun.analysis.stopping import LOOKS, in_question, looks_for, method_for, risk
from gpurun.measure.harness.schedule import Schedule
from gpurun.model.kinds.benchmark import Benchmark
from gpurun.model.kinds.oracle import Variant
from gpurun.model.samples import CaseRecord, Check, Device, Samples, Series, Timing
from gpurun.verify.kinds.benchmark import _against_rule as against_rule

VARIANTS = {"base": Variant("k.py:f"), "other": Variant("k.py:f")}
ROUND_SECONDS = 0.004


def simulated(
    slowdowns, between, margin=0.01, within=0.004, start_seconds=0.0, budget=None, crew=0.0, method=2
):
    """A benchmark with a case for each slowdown. `between` is the noise from process to process."""
    rng, count = random.Random(5), len(slowdowns)
    samples = Samples("benchmark", Device("cpu", "CPU", "2", 1), dict.fromkeys(VARIANTS, "k.py:f"))
    samples = replace(samples, baseline="base", margin=margin, looks=looks_for(None, method), method=method)
    schedule = Schedule(Benchmark(VARIANTS, margin=margin, budget=budget), samples, count, math.inf)
    records = [CaseRecord({"n": at}, dict.fromkeys(VARIANTS, Check(True))) for at in range(count)]

    def series(rounds, factor):
        own = 100 * factor * math.exp(rng.gauss(0, between))
        return Series(tuple(own * math.exp(rng.gauss(0, within)) for _ in range(rounds)))

    process, elapsed = 0, crew
    while not process or schedule.goes_on(process, records, elapsed, crew):
        for at, quota in enumerate(schedule.quotas(process, records, count)):
            if quota:
                rounds = quota.rounds or quota.USUAL
                times = {"base": series(rounds, 1), "other": series(rounds, slowdowns[at])}
                timing = Timing(process, times, seconds=rounds * ROUND_SECONDS)
                records[at] = replace(records[at], timings=(*records[at].timings, timing))
                elapsed += timing.seconds * bool(process)
        process, elapsed = process + 1, elapsed + start_seconds
    return replace(samples, cases=tuple(records))


def verdicts(samples):
    return Counter(row.results["other"].verdict for row in summarise(samples).cases)


@pytest.mark.parametrize(
    ("freedom", "chance", "wanted"), [(1, 0.1, 6.314), (2, 0.02, 6.965), (4, 0.01, 4.604), (7, 0.02, 2.998)]
)
def test_students_t_at_any_risk(freedom, chance, wanted):
    assert student(freedom, chance) == pytest.approx(wanted, abs=1e-3)


def test_the_looks_share_five_percent():
    for looks in (LOOKS, looks_for(None, 4)):
        assert sum(risk(looks, look) for look in looks) == pytest.approx(0.05)
    assert (risk(LOOKS, 2), risk(LOOKS, 4), risk((7,), 7)) == (risk(LOOKS, 3), risk(LOOKS, 5), 0.05)


def test_the_intervals_of_all_looks_hold_together():
    samples = simulated([1.01] * 300, between=0.003, within=0.001)
    misses = 0
    for record in samples.cases:
        seen = (summarise_case(samples, replace(record, timings=record.timings[:look])) for look in LOOKS)
        results = [row.results["other"] for row in seen]
        misses += any(not one.speedup_low <= 1 / 1.01 <= one.speedup_high for one in results)
    assert sum(len(record.timings) == LOOKS[-1] for record in samples.cases) > 270
    assert 3 <= misses <= 20


def test_small_slowdowns_are_found_and_none_is_made_up():
    assert verdicts(simulated([1.0] * 100, 0.001)) == {"equivalent": 100}
    assert verdicts(simulated([1.02] * 100, 0.001)) == {"slower": 100}
    assert verdicts(simulated([1.01] * 100, 0.001, margin=0.005, budget=40))["slower"] >= 90


def test_revisions_need_verdicts_only_on_a_variant_and_its_counterpart():
    old = "@0123456789"
    assert in_question(["a", "b", "c"]) == [("a", "b"), ("a", "c"), ("b", "c")]
    assert in_question(["a", "b", "new", f"a{old}", f"b{old}", f"gone{old}"]) == [
        ("a", f"a{old}"), ("b", f"b{old}"), ("new", f"gone{old}"),
    ]  # fmt: skip


def test_revisions_get_a_further_look_for_what_differs_between_their_processes():
    """A kernel with a grid barrier differs by so much on an H100."""
    paired = Benchmark({**VARIANTS, "base@0123456789": Variant("k.py:f")})
    assert [method_for(paired, gpu=True), method_for(paired, gpu=False)] == [4, 3]
    assert method_for(Benchmark(VARIANTS), gpu=True) == 2
    plain, revisions = (simulated([1.0] * 40, 0.0045, budget=60, method=method) for method in (3, 4))
    assert verdicts(plain)["equivalent"] < 28 and verdicts(revisions)["equivalent"] >= 34
    assert set(verdicts(revisions)) <= {"equivalent", "inconclusive"} and not list(against_rule(revisions))


def test_what_a_clear_case_saves_goes_to_the_undecided_one():
    samples = simulated([2.0, 1.01, 3.0], 0.001)
    clear, close, _ = summarise(samples).cases
    assert (clear.stopped, clear.processes, clear.rounds) == ("decided", 3, 30)
    assert (close.stopped, close.processes) == ("processes", 8) and close.rounds > 250
    assert sum(timing.seconds for record in samples.cases for timing in record.timings) <= 3.0
    (costly,) = summarise(simulated([1.01], 0.001, start_seconds=0.8)).cases
    assert (costly.stopped, costly.processes) == ("budget", 3)
    # Two processes take as long to start side by side as three did.
    (crewed,) = summarise(simulated([1.01], 0.001, crew=1.5)).cases
    assert (crewed.stopped, crewed.processes) == ("budget", 3)
    noisy = summarise(simulated([1.5] * 10, 0.1, start_seconds=5)).cases
    assert [row.results["other"].verdict for row in noisy] == ["slower"] * 10
    assert max(row.processes for row in noisy) > 3


def test_verify_repeats_the_rule_and_earlier_samples_keep_their_method():
    samples = simulated([2.0, 1.01], 0.001)
    clear, close = samples.cases
    assert not list(against_rule(samples))
    more = replace(clear, timings=(*clear.timings, *(replace(clear.timings[0], process=n) for n in (3, 4))))
    picked = replace(close, timings=close.timings[:2] + close.timings[3:6])
    first, second = against_rule(replace(samples, cases=(more, picked)))
    assert "was decided after 3 processes" in first and "does not hold the processes" in second
    new, old = summarise(samples), summarise(replace(samples, looks=()))
    assert (new.schema, old.schema, old.cases[0].stopped) == (
        "gpurun.benchmark/2",
        "gpurun.benchmark/1",
        None,
    )
    assert old.cases[0].results["other"].speedup_high < new.cases[0].results["other"].speedup_high


def test_revisions_and_configurations_are_summarised_by_the_method_that_the_samples_name():
    """Only `tie` and `base` are hard to tell apart, and they are no counterparts."""
    old = "base@0123456789"
    processes = [{"base": 100, "tie": tie, old: 200} for tie in (80, 100, 125)]
    timings = [
        Timing(at, {name: Series((us,) * 4) for name, us in one.items()}) for at, one in enumerate(processes)
    ]
    names = list(processes[0])
    record = CaseRecord({}, dict.fromkeys(names, Check(True)), timings=tuple(timings))
    record = replace(record, kernels=dict.fromkeys(names, ("gemm",)))
    samples = Samples("benchmark", Device("cpu", "CPU", "2", 1), dict.fromkeys(names, "k.py:f"), (record,))
    samples = replace(samples, baseline="base", looks=LOOKS, configurations={"tie": {"block": 64}})
    found = {}
    for metrics in (summarise(samples), summarise(replace(samples, method=3))):
        (row,) = metrics.cases
        found[metrics.schema] = row.stopped, [name for name in names if row.results[name].flags]
    assert found == {"gpurun.benchmark/2": ("budget", ["tie", old]), "gpurun.benchmark/3": ("decided", [])}
