"""The comparison that one run of two revisions holds. Its verdicts are the benchmark's own."""

from __future__ import annotations

from dataclasses import replace

from gpurun.analysis.benchmark import net_times, summarise_case
from gpurun.core.errors import UsageError
from gpurun.evidence.run import Run
from gpurun.model.kinds import KINDS
from gpurun.model.phase import Phase, with_needs
from gpurun.model.revisions import unmarked
from gpurun.model.samples import Samples, case_label
from gpurun.review.compare import Comparer, Comparison, Setback, change_of, metrics_of, timed_phases
from gpurun.review.kinds.benchmark import read_samples
from gpurun.review.timed import counterparts, margin_between_revisions


def _variants(found: Comparer, phase: Phase, samples: Samples, sides: tuple[str | None, ...]) -> None:
    before, after = (
        {unmarked(name)[0]: name for name in samples.variants if unmarked(name)[1] == side} for side in sides
    )
    pairs = counterparts(list(before), list(after), found.stated)
    found.unmatched += [
        f"{phase.name}: variant {n} is only in the first revision" for n in before if n not in pairs
    ]
    found.unmatched += [
        f"{phase.name}: variant {n} is only in the second revision" for n in after if n not in pairs.values()
    ]
    for side, names in (("before", before), ("after", after)):
        for name, full in names.items():
            failed = ((row.case, row.checks[full]) for row in samples.cases if full in row.checks)
            case, check = next(((case, check) for case, check in failed if not check.passed), ({}, None))
            if check:
                found.setbacks.append(Setback(side, phase.name, name, check.cause or "error"))
                told = f"on {case_label(case)}: {check.reason}"
                if side == "after":
                    found.broken.append(f"{phase.name}: {name} now fails {told}")
                else:
                    found.notes.append(f"{phase.name}: the earlier {name} fails {told}")
    # A phase that prefers a GPU may have fallen back to the CPU.
    gpu = not (samples.device and samples.device.kind == "cpu")
    usual = margin_between_revisions(samples.margin, samples.mode, gpu=gpu)
    samples = replace(samples, margin=usual if found.margin is None else found.margin)
    for record in samples.cases:
        results, times = summarise_case(samples, record).results, net_times(record)
        for was, name in pairs.items():
            if before[was] in results and after[name] in results:
                versus = results[after[name]].versus[before[was]]
                both = times[before[was]], times[after[name]]
                found.changes.append(
                    change_of(phase.name, record.case, was, name, both, versus, samples.margin)
                )


def _runs(found: Comparer, run: Run, sides: tuple[str | None, ...]) -> None:
    """Each revision's own `run` phases, which ran one after the other."""
    phases, timed = (
        run.plan.phases,
        timed_phases(run, [p.name for p in run.plan.phases.values() if not p.measure]),
    )
    before, after = (
        {unmarked(p.name)[0]: p.name for p in phases.values() if not p.measure and p.revision == side}
        for side in sides
    )
    needed = with_needs(phases, [need for phase in phases.values() for need in phase.needs])
    for side, names in (("before", before), ("after", after)):
        for name, full in names.items():
            state = run.phases[full]
            if not (state.ended_well or state.blocked or phases[full].allow_failure):
                found.setbacks.append(Setback(side, name, None, "build" if full in needed else "failed"))
                if side == "after":
                    found.broken.append(f"{name} now fails: {state.reason or state.status}")
                else:
                    found.notes.append(f"the earlier {name} fails: {state.reason or state.status}")
    for name in (name for name in after if name in before):
        both = metrics_of(run, before[name]), metrics_of(run, after[name])
        # Beside a phase that failed before it wrote any, all metrics would read as changed.
        if all(both) or all(run.phases[side[name]].ended_well for side in (before, after)):
            found.add_metrics(name, *both)
        if before[name] in timed and after[name] in timed:
            found.add(name, timed[before[name]], timed[after[name]])


def compare_revisions(run: Run, found: Comparer) -> Comparison:
    revisions = run.plan.revisions
    if not revisions:
        raise UsageError(
            f"the run {run.run_id} compared no revisions", remedy="Name two runs, or --base REV SPEC."
        )
    if run.status == "running":
        raise UsageError(f"the run {run.run_id} has not ended")
    sides = (*revisions, None)[:2]
    found.notes += [f"{one.name} {note}" for one in revisions.values() for note in one.notes]
    _runs(found, run, sides)
    oracles, warnings = dict[str, None](), list[str]()
    for phase in (phase for phase in run.plan.phases.values() if phase.measure):
        state = run.phases[phase.name]
        samples = read_samples(run, state.receipt) if state.receipt and KINDS[phase.kind].paired else None
        known = len(found.setbacks)
        if samples:
            oracles[" and ".join(filter(None, (samples.inputs, samples.reference, samples.check)))] = None
            _variants(found, phase, samples, sides)
            warnings += [f"{phase.name}: {note}" for note in samples.notes]
        theirs = any(one.side == "after" for one in found.setbacks[known:])
        if not (state.ended_well or theirs or (state.blocked and found.setbacks)):
            found.setbacks.append(Setback("both", phase.name, None, "failed"))
            found.broken.append(f"{phase.name} did not pass: {state.reason or state.status}")
    # First, because the last note is taken for the reason why a revision cannot be compared.
    found.notes[:0] = warnings
    names = [revisions[label].described if label else "the working tree" for label in sides]
    oracle = f"Both met the working tree's inputs and oracle: {'; '.join(oracles)}." if oracles else None
    archive = str(run.archive) if run.archive else None
    return replace(found.comparison(*names), run_id=run.run_id, archive=archive, oracle=oracle)
