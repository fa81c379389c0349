"""A benchmark's samples against the plan, the sources and the machine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpurun.analysis.benchmark import summarise_case
from gpurun.analysis.stopping import decided, looks_for
from gpurun.lang.cases import amount
from gpurun.model.kinds.benchmark import Benchmark
from gpurun.model.samples import Samples, case_label
from gpurun.verify.kinds import Claim
from gpurun.verify.kinds.oracle import check_samples


def check_benchmark(claim: Claim) -> None:
    benchmark: Benchmark = claim.settings
    samples: Samples = claim.samples
    own = {"mode": benchmark.mode, "margin": benchmark.margin, "baseline": benchmark.standing_baseline}
    looks = {"looks": looks_for(benchmark.processes, samples.method)} if samples.looks else {}
    check_samples(claim, {"kind": "benchmark", **own, **looks})
    claim.refute(_against_rule(samples))
    claim.refute(_against_amounts(samples, benchmark))


def check(claim: Claim) -> None:
    check_benchmark(claim)
    samples: Samples = claim.samples
    timed = sum(bool(row.timings) for row in samples.cases)
    device = samples.device.label if samples.device else "no device"
    claim.audit.proved.append(
        f"{claim.receipt.phase}: every statistic and verdict follows from the raw samples by "
        f"{claim.metrics.schema}, and each result's case ({timed} in all) passed its oracle on {device} "
        "with these sources."
    )


def _against_amounts(samples: Samples, benchmark: Benchmark) -> Iterator[str]:
    """Rates are these over the times."""
    for record in samples.cases:
        for key in ("bytes", "flops") if record.timings else ():
            if (due := amount(key, getattr(benchmark, key), record.case)) not in (None, getattr(record, key)):
                yield f"counts {getattr(record, key)} {key} on {case_label(record.case)}, and the plan {due}"


def _against_rule(samples: Samples) -> Iterator[str]:
    """Stopping at a look is always valid. Leaving out a process is not, nor going on for another verdict."""
    for record in samples.cases if samples.looks else ():
        label, count = case_label(record.case), len(record.timings)
        if [timing.process for timing in record.timings] != list(range(count)) or count > samples.looks[-1]:
            yield f"does not hold the processes that the stopping rule takes on {label}"
        # A variant that failed later may have been what kept the case open.
        elif all(check.passed for check in record.checks.values()):
            for look in (look for look in samples.looks if look < count):
                seen = summarise_case(samples, replace(record, timings=record.timings[:look]))
                if decided(seen, samples.margin, samples.method):
                    yield f"goes on sampling {label}, which was decided after {look} processes"
