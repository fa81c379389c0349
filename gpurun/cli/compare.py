"""`compare` and `bisect`."""

from __future__ import annotations

from pathlib import Path

import click

from gpurun.cli.completion import PHASE, RUN_OR_FILE
from gpurun.cli.output import Command, ask, json_option, print_json, say, show, suggest_next
from gpurun.cli.specs import backend_option, override_options
from gpurun.core.errors import EXIT_FAILED


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=")[::2] for text in texts]
    if not all(old and new for old, new in pairs):
        raise click.BadParameter("it has the form OLD=NEW")
    return dict(pairs)


def _running_options(command: Command) -> Command:
    for option in (
        click.option("--yes", "-y", is_flag=True, help="Do not ask before spending money."),
        click.option(
            "--only",
            metavar="PHASE",
            type=PHASE,
            multiple=True,
            help="Just this phase and its needs. Repeatable. Default: the benchmarks, if there are any.",
        ),
        backend_option,
        override_options,
    ):
        command = option(command)
    return command


@click.command()
@click.argument("sides", metavar="A B | --base REV SPEC", type=RUN_OR_FILE, nargs=-1)
@click.option(
    "--base", metavar="REV", help="Build this revision too, and interleave its variants with today's."
)
@_running_options
@click.option(
    "--margin",
    type=float,
    help="The fraction within which times are equivalent. Default: the benchmark's own, but at least 0.05 on "
    "a CPU, and 0.02 between two runs on a GPU.",
)
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="OLD=NEW",
    callback=_pairs,
    help="Compare A's variant OLD with B's variant NEW.",
)
@click.option("--allow-unlike", is_flag=True, help="Compare runs on unlike hardware or in unlike modes.")
@click.option(
    "--format", "form", type=click.Choice(["text", "markdown"]), default="text", help="Default: text."
)
@json_option
def compare(
    sides: tuple[str, ...],
    base: str | None,
    sets: tuple[str, ...],
    params_files: tuple[Path, ...],
    backend: str | None,
    only: tuple[str, ...],
    yes: bool,
    margin: float | None,
    variants: dict[str, str],
    allow_unlike: bool,
    form: str,
    as_json: bool,
) -> int:
    """Compare the timings and metrics of two runs, or of a revision and the working tree.

    A and B are runs of this project or archives. Exits 1 if a variant is slower in B, or was timed in A
    and fails in B. With --base, one run measures both sides; name that run alone to see its comparison again.

    \b
    Examples:
      gpurun compare --base origin/main specs/softmax.yaml
      gpurun compare main.tar.gz latest
      gpurun compare main.tar.gz latest --variant grid=row --format markdown
    """
    if len(sides) not in ((1,) if base is not None else (1, 2)):
        raise click.UsageError("Give two runs to compare, or --base REV and one spec.")
    if base is None and (sets or params_files or backend or only):
        raise click.UsageError("--set, --params, --backend and --only go with --base.")

    from gpurun.commands.compare import compare as compare_runs
    from gpurun.report.comparison import comparison_markdown, comparison_parts, verdict

    if base is None:
        comparison = compare_runs(*sides, margin=margin, allow_unlike=allow_unlike, variants=variants)
    else:
        from gpurun.cli.progress import progress
        from gpurun.commands.revisions import compare_with
        from gpurun.compiler.compile import Options
        from gpurun.review.compare import Comparer
        from gpurun.store.home import Home

        options, found = (
            Options({}, sets, params_files, backend, only),
            Comparer(margin, allow_unlike, variants),
        )
        with progress(as_json) as observer:
            comparison = compare_with(
                base, Path(sides[0]), options, found, Home.find(), observer, None if yes else ask
            )
    if form == "markdown":
        say(comparison_markdown(comparison), stderr=as_json)
    elif as_json:
        show([verdict(comparison)], stderr=True)
    else:
        show(comparison_parts(comparison))
        if sides[1:]:
            suggest_next("diff", *sides)
        else:
            suggest_next("report", sides[0] if base is None else comparison.run_id)
    if as_json:
        print_json(comparison)
    return EXIT_FAILED if comparison.regressed else 0


@click.command()
@click.argument("spec", type=click.Path(path_type=Path))
@click.option("--good", metavar="REV", required=True, help="A commit from before the trouble.")
@click.option("--bad", metavar="REV", default="HEAD", help="A later one that has it. Default: HEAD.")
@_running_options
@click.option(
    "--margin", type=float, help="The fraction up to which a commit is not slower. Default: as for compare."
)
@json_option
def bisect(
    spec: Path,
    good: str,
    bad: str,
    sets: tuple[str, ...],
    params_files: tuple[Path, ...],
    backend: str | None,
    only: tuple[str, ...],
    yes: bool,
    margin: float | None,
    as_json: bool,
) -> int:
    """Find the first commit that is slower or wrong, by the working tree's inputs and oracle.

    Each step is a run of two commits. Exits 1 if it cannot tell.

    \b
    Example:
      gpurun bisect specs/softmax.yaml --good v1.4
    """
    from gpurun.commands.revisions import bisect as search
    from gpurun.compiler.compile import Options
    from gpurun.engine.observer import Observer
    from gpurun.report.bisection import conclusion, step_line
    from gpurun.store.home import Home

    found = search(
        spec,
        good,
        bad,
        Options({}, sets, params_files, backend, only),
        margin=margin,
        home=Home.find(),
        observer=Observer(),
        confirm=None if yes else ask,
        told=lambda step: say(step_line(step), stderr=as_json),
    )
    say(conclusion(found), stderr=as_json)
    if as_json:
        print_json(found)
    return 0 if found.commit else EXIT_FAILED
