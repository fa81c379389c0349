"""Runs an oracle or a benchmark in processes that may crash or hang, and keeps what they find."""

from __future__ import annotations

import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from gpurun.analysis.benchmark import summarise_case
from gpurun.analysis.stopping import looks_for, method_for
from gpurun.core.errors import EXIT_FAILED, GpurunError, UsageError
from gpurun.core.files import write_atomic
from gpurun.core.records import encode
from gpurun.lang.cases import expand
from gpurun.measure.entry import exit_code
from gpurun.measure.harness.forks import Crew, Death, Line
from gpurun.measure.harness.messages import Activity, Assignment, Message, Quota, Who
from gpurun.measure.harness.preload import unfit_modules, warm_up
from gpurun.measure.harness.schedule import Schedule
from gpurun.measure.revisions.parents import with_parents
from gpurun.measure.torch.loading import LoadError, show_traceback
from gpurun.model.kinds import KINDS, part
from gpurun.model.kinds.benchmark import Benchmark
from gpurun.model.kinds.oracle import CheckedMetrics, FailedVariant, Oracle, configurations, functions
from gpurun.model.request import EXIT_ORACLE_FAILED, Request
from gpurun.model.samples import SAMPLES_FILE, CaseRecord, Check, Samples, case_label

#: Seconds after which one set-up or call counts as a hang, in place of the rule in `_patience`.
PATIENCE_VARIABLE = "GPURUN_CALL_TIMEOUT"
#: A process that waits its turn holds a CUDA context: about 0.6 GB of the card, and as much of the host.
_MOST_AT_ONCE, _ROOMY_CARD, _ROOMY_HOST = 3, 16 << 30, 8 << 30


def log(line: str) -> None:
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


class Halt(Exception):
    """The phase cannot go on, and no variant is to blame."""

    def __init__(self, reason: str, exit_code: int = EXIT_FAILED) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


def deadline_of(request: Request) -> float:
    """By the monotonic clock."""
    waited = time.time() - request.made if request.made else 0.0
    return time.monotonic() - waited + (request.seconds or math.inf)


def run(request: Request, out: Path) -> int:
    with with_parents(request) as request:
        return _conduct(request, out)


def _conduct(request: Request, out: Path) -> int:
    with conducting(request) as conductor:
        return conductor.run(out)


@contextmanager
def conducting(request: Request) -> Iterator[Conductor]:
    def work(line: Line, early: bool) -> None:
        part("measure.harness.child:work")(request, line, early)

    with closing(Crew(work)) as crew, tempfile.TemporaryFile() as answers:
        yield Conductor(request, crew, answers.fileno())


class Conductor:
    def __init__(self, request: Request, crew: Crew, answers: int) -> None:
        self.answers = answers
        measure: Oracle = request.measure
        notes, timing = [], {}
        if isinstance(measure, Benchmark):
            baseline = measure.standing_baseline
            if measure.baseline not in (None, baseline):
                notes.append(f"the baseline {measure.baseline} was skipped, so {baseline} stands in for it")
            measure = replace(measure, baseline=baseline, must_fail={})
            timing = {key: getattr(measure, key) for key in ("baseline", "mode", "margin")}
            timing["method"] = method_for(measure, gpu=bool(request.gpu_uuid))
            timing["looks"] = looks_for(measure.processes, timing["method"])
        self.request, self.crew = replace(request, measure=measure), crew
        self.deadline = deadline_of(request)
        self.records: list[CaseRecord] = []
        #: Those that ended a process, with the case and the way.
        self.fallen: dict[Who, tuple[int, Check]] = {}
        self.samples = Samples(
            kind="benchmark" if timing else "oracle",
            device=None,
            variants=functions(measure.variants),
            must_fail=functions(measure.must_fail),
            configurations=configurations(measure),
            skipped=request.skipped,
            inputs=measure.inputs,
            reference=measure.reference,
            check=measure.check,
            tolerance=measure.tolerance,
            options=measure.options,
            seed=measure.seed,
            **timing,
            notes=tuple(notes),
        )

    def measure(self) -> tuple[Samples, int]:
        """The samples, and the exit code for when they do not pass. An interrupt ends it in good order."""
        code = EXIT_ORACLE_FAILED
        try:
            self.cases, self.fixed_patience = expand(self.request.measure.cases), fixed_patience()
            if self.samples.variants:
                self._warm_up()
                measure = self.request.measure
                self._benchmark(measure) if isinstance(measure, Benchmark) else self._pass(0)
        except (Halt, GpurunError) as error:
            code = error.exit_code if isinstance(error, Halt) else exit_code(error)
            self.samples = replace(self.samples, error=str(error))
        except KeyboardInterrupt:
            code = EXIT_FAILED
            step = self.crew.step
            doing = f"{step.who.name} was {step.doing}" if step.who else step.doing
            self.samples = replace(
                self.samples, error=f"it was stopped after {len(self.records)} cases, while {doing}"
            )
        return replace(self.samples, cases=tuple(self.records)), code

    def run(self, out: Path) -> int:
        """Measure, leave the records in `out`, and return the exit code."""
        # A timeout or a cancel then still leaves the cases that were finished.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        samples, code = self.measure()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.crew.dismiss()
        metrics: CheckedMetrics = part(KINDS[samples.kind].summarise)(samples)
        write_atomic(out / SAMPLES_FILE, encode(samples))
        write_atomic(out / "metrics.json", encode(metrics))
        for warning in metrics.warnings:
            log(f"warning: {warning}")
        for name, result in metrics.variants.items():
            if isinstance(result, FailedVariant):
                log(f"{name} failed {result.reason}")
                if result.repeat:
                    log(f"  to repeat it: {result.repeat}")
        log(metrics.reason or f"passed. {metrics.measured}")
        return 0 if metrics.passed else code

    def _warm_up(self) -> None:
        try:
            warm_up(self.request)
        except LoadError as error:
            show_traceback(error.__cause__ or error)
            raise
        for name in unfit_modules():
            self._note(
                f"importing {name} starts the device, so it was not preloaded: each process imports it"
            )

    def _left(self) -> float:
        """Seconds until the records have to be written."""
        return self.deadline - time.monotonic() - min(5.0, 0.1 * (self.request.seconds or 0))

    def _benchmark(self, measure: Benchmark) -> None:
        cases = len(self.cases)
        schedule = Schedule(measure, self.samples, cases, self._left(), bool(self.request.revisions))
        process, took, start, began = 0, 0.0, 0.0, time.monotonic()
        while not process or schedule.goes_on(process, self.records, time.monotonic() - began, start):
            if took > self._left():
                self._note(f"the timeout left room for {process} of {schedule.look_after(process)} processes")
                return
            if self._side_by_side() and not self.crew.waiting:
                count, before = min(schedule.look_after(process) - process, _MOST_AT_ONCE), time.monotonic()
                self.crew.hire(count, lambda step: self._left() <= 0)
                start = time.monotonic() - before
            took = self._pass(process, schedule.quotas(process, self.records, cases))
            if took == math.inf:
                return
            if process == 0:
                # The first process also compiles, and runs the whole oracle, so it says little of the next.
                began += took
                took = sum(timing.seconds for record in self.records for timing in record.timings)
            process += 1

    def _side_by_side(self) -> bool:
        """Whether there is room for processes that wait their turn. On a CPU they start in no time."""
        request = self.request
        return (request.gpu_memory or 0) >= _ROOMY_CARD and (request.memory or math.inf) >= _ROOMY_HOST

    def _pass(self, process: int, quotas: tuple[Quota | None, ...] = ()) -> float:
        """Take one process through its cases, replacing it as often as it dies.

        Returns the seconds that it took, which are infinite if the timeout cut it short.
        """
        began = time.monotonic()
        order = Assignment(self.request, process, quotas=quotas, answers=self.answers if quotas else None)
        due = order.positions(len(self.cases))
        while due:
            rejected = [name for row in self.records for name, c in row.must_fail.items() if not c.passed]
            failed = [tuple(name for name, c in row.checks.items() if not c.passed) for row in self.records]
            without = (*self.fallen, *(Who("must_fail", name) for name in rejected))
            order = replace(order, first=due[0], without=without, failed=tuple(failed) if process else ())
            blamed = False
            for event in self.crew.run(order, lambda step: self._overdue(step, process)):
                if isinstance(event, Message):
                    self._take(event)
                    if event.culprit and event.check:
                        blamed = self._fall(event.culprit, due[0], event.check)
                    if event.record:
                        self._keep(due.pop(0), event.record, process)
                elif due and not blamed:
                    if process and event.stuck is not None and self._left() <= 0:
                        self._note(f"the timeout ended process {process + 1} after {due[0]} cases")
                        return math.inf
                    self._blame(event, due[0])
        if process:
            log(f"process {process + 1} has timed {sum(map(bool, quotas))} of {len(self.cases)} cases")
        return time.monotonic() - began

    def _take(self, report: Message) -> None:
        old = self.samples
        if report.device and not old.device:
            log(f"{old.kind} on {report.device.label}: {', '.join(old.variants)}")
        self.samples = replace(
            old,
            device=old.device or report.device,
            sources=dict(sorted({**old.sources, **report.sources}.items())),
            libraries=dict(sorted({**old.libraries, **report.libraries}.items())),
        )
        for note in report.notes:
            self._note(note)
        if report.error:
            raise Halt(report.error, report.exit_code)

    def _note(self, note: str) -> None:
        if note not in self.samples.notes:
            self.samples = replace(self.samples, notes=(*self.samples.notes, note))

    def _patience(self, step: Activity) -> float:
        """Half of the time that was left, so that the others still get their turn."""
        if self.fixed_patience:
            return self.fixed_patience
        seconds = self.request.seconds
        most = max((self.deadline - step.since) / 2, seconds / 10) if seconds else 900.0
        return most if step.usual is None else min(most, max(60.0, 100 * step.usual))

    def _overdue(self, step: Activity, process: int) -> bool:
        if process and self._left() <= 0:
            return True
        return step.who is not None and time.monotonic() - step.since > self._patience(step)

    def _blame(self, ending: Death, position: int) -> None:
        # The signal that stops a phase can reach the measuring process before it reaches this one.
        if ending.code == -signal.SIGTERM:
            raise KeyboardInterrupt
        if ending.step.who is None:
            raise Halt(f"on {case_label(self.cases[position])}, the measuring process {ending}")
        self._fall(ending.step.who, position, ending.check)

    def _fall(self, who: Who, position: int, check: Check) -> bool:
        self.fallen[who] = position, check
        log(f"{who.name}: {check.reason}; a new process goes on without it")
        if position < len(self.records):
            self.records[position] = _with(self.records[position], who, check)
        return True

    def _keep(self, position: int, record: CaseRecord, process: int) -> None:
        if position < len(self.records):
            old = self.records[position]
            failures = {name: check for name, check in record.checks.items() if not check.passed}
            checks, timings = {**old.checks, **failures}, old.timings + record.timings
            record = replace(old, checks=checks, timings=timings, unfit=old.unfit or record.unfit)
        for who, (where, check) in self.fallen.items():
            if where == position:
                record = _with(record, who, check)
        self.records[position : position + 1] = [record]
        if process == 0:
            log(f"[{position + 1}/{len(self.cases)}] {case_label(record.case)}: {self._outcome(record)}")

    def _outcome(self, record: CaseRecord) -> str:
        results = summarise_case(self.samples, record).results
        words = {name: "ok" if check.passed else "FAILED" for name, check in record.checks.items()}
        words |= {name: f"{result.median_us:.1f} us" for name, result in results.items()}
        words |= {name: "rejected" for name, check in record.must_fail.items() if not check.passed}
        return record.unfit or ", ".join(f"{name} {word}" for name, word in words.items())


def _with(record: CaseRecord, who: Who, check: Check) -> CaseRecord:
    if who.role == "fault":
        return replace(record, faults={**record.faults, who.name: "rejected"})
    if who.role == "must_fail":
        return replace(record, must_fail={**record.must_fail, who.name: check})
    return replace(record, checks={**record.checks, who.name: check})


def fixed_patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE, "0")
    try:
        return max(0.0, float(text))
    except ValueError:
        raise UsageError(f"{PATIENCE_VARIABLE} has to be a number of seconds, and is {text!r}") from None
