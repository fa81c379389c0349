"""The commands that run a spec's code or stop it: apply, rerun, resume, cancel."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpurun.cli.completion import PHASE, RUN, RUN_OR_FILE
from gpurun.cli.inspect import print_run
from gpurun.cli.output import ask, json_option, print_json, say, show, suggest_next
from gpurun.cli.specs import backend_option, override_options

if TYPE_CHECKING:
    from gpurun.evidence.run import Run
    from gpurun.plan.model import Plan

_only = click.option(
    "--only", metavar="PHASE", type=PHASE, multiple=True, help="Just this phase and its needs. Repeatable."
)
_detach = click.option("--detach", is_flag=True, help="Return at once, and drive the run in the background.")
_yes = click.option(
    "--yes", "-y", is_flag=True, help="Do not ask before spending money or running others' code."
)
_note = click.option("--note", metavar="TEXT", help="Why this run was made; kept in its evidence.")
_KEPT = 20


def _finish(run: Run, as_json: bool) -> int:
    if run.status != "running":
        print_run(run, as_json, watched=True)
        return run.exit_code or 0
    say(f"Run {run.run_id} goes on in the background.", stderr=as_json)
    if as_json:
        print_run(run, as_json)
    else:
        suggest_next("logs", run.run_id, "-f")
    return 0


def _watch(
    compile_plan: Callable[[], Plan],
    spec: Path,
    detach: bool,
    yes: bool,
    follows: str | None,
    note: str | None,
    keep: int,
    as_json: bool,
) -> int:
    from gpurun.cli.progress import progress
    from gpurun.commands.watch import watch
    from gpurun.core.errors import EXIT_INTERRUPTED, GpurunError, SpecError
    from gpurun.plan.saved import is_plan
    from gpurun.store.home import Home

    if detach or is_plan(spec) or not spec.is_file():
        raise click.UsageError(
            f"--watch {'cannot --detach' if detach else f'needs a spec, and {spec} is none'}"
        )
    for ended in watch(
        compile_plan,
        spec,
        Home.find(),
        partial(progress, as_json),
        follows=follows,
        note=note,
        keep=keep,
        confirm=None if yes else ask,
    ):
        if isinstance(ended, GpurunError):
            say(str(ended) if isinstance(ended, SpecError) else f"error: {ended}", stderr=True)
            if as_json:
                print_json({"error": ended.message, "exit_code": ended.exit_code})
        else:
            print_run(ended, as_json, watched=True)
        sys.stdout.flush()
        if ended.exit_code != EXIT_INTERRUPTED:
            kept = f" The latest {keep} runs of this watch are kept." * bool(keep)
            say(f"Watching for changes; Ctrl-C ends it.{kept}", stderr=True)
    return EXIT_INTERRUPTED


@click.command()
@click.argument("spec", metavar="SPEC|PLAN", type=click.Path(path_type=Path))
@override_options
@backend_option
@_only
@_detach
@_yes
@click.option(
    "--follows",
    metavar="RUN",
    type=RUN_OR_FILE,
    help="Link this run to an earlier one, and share its ledger.",
)
@click.option("--watch", is_flag=True, help="Apply again whenever the spec, a source or an input changes.")
@click.option(
    "--keep",
    metavar="N",
    type=click.IntRange(0),
    help=f"With --watch: delete this watch's runs but the latest N; 0 keeps all. Default: {_KEPT}.",
)
@_note
@json_option
def apply(
    spec: Path,
    sets: tuple[str, ...],
    params_files: tuple[Path, ...],
    backend: str | None,
    only: tuple[str, ...],
    detach: bool,
    yes: bool,
    follows: str | None,
    watch: bool,
    keep: int | None,
    note: str | None,
    as_json: bool,
) -> int:
    """Run a spec or a saved plan, and leave a verified archive.

    \b
    Examples:
      gpurun apply specs/softmax.yaml
      gpurun apply specs/softmax.yaml --set dtype=float32 --backend modal --detach
      gpurun apply specs/softmax.yaml --follows latest --note "wider loads"
      gpurun apply spec.yaml --watch --keep 5
    """

    def compile_plan() -> Plan:
        from gpurun.compiler.compile import compile_source

        return compile_source(spec, sets=sets, params_files=params_files, backend=backend, only=only)

    if watch:
        return _watch(
            compile_plan, spec, detach, yes, follows, note, _KEPT if keep is None else keep, as_json
        )
    if keep is not None:
        raise click.UsageError("--keep goes with --watch")
    with ExitStack() as stack:
        if not detach and backend in (None, "local"):
            from gpurun.worker.standby import standing_by

            stack.enter_context(standing_by())
        plan = compile_plan()
        if all(plan.backends[job.backend].type != "local" for job in plan.jobs):
            stack.close()

        from gpurun.cli.progress import progress
        from gpurun.commands.apply import apply as apply_plan

        observer = stack.enter_context(progress(as_json))
        run = apply_plan(
            plan, follows=follows, note=note, detach=detach, yes=yes, observer=observer, confirm=ask
        )
    return _finish(run, as_json)


@click.command()
@click.argument("reference", metavar="RUN|ARCHIVE", type=RUN_OR_FILE)
@override_options
@backend_option
@_only
@click.option("--continue", "continues", is_flag=True, help="Start each phase from its checkpoint in RUN.")
@click.option("--no-pins", is_flag=True, help="Resolve packages afresh, not to the recorded versions.")
@_detach
@_yes
@_note
@json_option
def rerun(
    reference: str,
    sets: tuple[str, ...],
    params_files: tuple[Path, ...],
    backend: str | None,
    only: tuple[str, ...],
    no_pins: bool,
    continues: bool,
    detach: bool,
    yes: bool,
    note: str | None,
    as_json: bool,
) -> int:
    """Start a new, linked run from a run's stored spec, sources and package versions.

    \b
    Examples:
      gpurun rerun latest --set dtype=float32
      gpurun rerun latest --continue --set steps=200
      gpurun rerun their-run.tar.gz --backend slurm
    """
    from gpurun.cli.progress import progress
    from gpurun.commands.diff import diff_plans
    from gpurun.commands.rerun import rerun as rerun_stored
    from gpurun.report.diff import diff_parts
    from gpurun.report.terminal.layout import BLANK
    from gpurun.store.home import Home

    def show_changes(old: Plan, new: Plan) -> None:
        show([*diff_parts(diff_plans(old, new), terse=as_json), *[BLANK] * (not as_json)], stderr=as_json)

    with progress(as_json) as observer:
        run = rerun_stored(
            Home.find(),
            reference,
            observer,
            show_changes,
            sets=sets,
            params_files=params_files,
            backend=backend,
            only=only,
            note=note,
            pin=not no_pins,
            continues=continues,
            detach=detach,
            confirm=None if yes else ask,
        )
    return _finish(run, as_json)


@click.command()
@click.argument("reference", metavar="RUN", type=RUN)
@_only
@_detach
@_yes
@json_option
def resume(reference: str, only: tuple[str, ...], detach: bool, yes: bool, as_json: bool) -> int:
    """Reattach to a run, and run the phases that are not complete.

    \b
    Example:
      gpurun resume latest
    """
    from gpurun.cli.progress import progress
    from gpurun.commands.resume import resume as resume_run
    from gpurun.store.home import Home

    # The run's bounds were agreed to when it was applied, so a script need not agree again.
    confirm = ask if sys.stdin.isatty() and not yes else None
    with progress(as_json) as observer:
        run = resume_run(Home.find(), reference, observer, only=only, detach=detach, confirm=confirm)
    return _finish(run, as_json)


@click.command()
@click.argument("reference", metavar="RUN", type=RUN)
@json_option
def cancel(reference: str, as_json: bool) -> int:
    """Stop a run, collect what exists and seal its archive.

    \b
    Example:
      gpurun cancel latest
    """
    from gpurun.cli.progress import progress
    from gpurun.commands.resume import cancel as cancel_run
    from gpurun.core.errors import EXIT_UNAVAILABLE
    from gpurun.evidence.run import unsettled
    from gpurun.store.home import Home

    with progress(as_json) as observer:
        run = cancel_run(Home.find(), reference, observer)
    print_run(run, as_json)
    return EXIT_UNAVAILABLE if unsettled(run) else 0
