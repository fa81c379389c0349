"""init, validate, schema and plan: the commands that read or write a spec and run nothing."""

from __future__ import annotations

from dataclasses import field
from pathlib import Path

import click

from gpurun.cli.completion import BACKEND, PHASE, TEMPLATE
from gpurun.cli.output import Command, json_option, print_json, say, show, suggest_next
from gpurun.core.errors import BoundError, GpurunError, Problem, SpecError
from gpurun.core.frozen import frozen
from gpurun.core.records import SPARSE


@frozen
class _Validation:
    spec: str
    valid: bool = True
    problems: tuple[Problem, ...] = ()
    warning: str | None = field(default=None, metadata=SPARSE)
    error: str | None = field(default=None, metadata=SPARSE)


backend_option = click.option(
    "--backend", metavar="NAME", type=BACKEND, help="The backend for phases that name none."
)


def override_options(command: Command) -> Command:
    """Adds `sets` and `params_files`."""
    command = click.option(
        "--params",
        "params_files",
        multiple=True,
        metavar="FILE",
        type=click.Path(path_type=Path),
        help="Take parameters from a YAML or JSON file.",
    )(command)
    return click.option(
        "--set", "sets", multiple=True, metavar="NAME=VALUE", help="Set a parameter. Wins over --params."
    )(command)


def _init_workflow(folder: Path, source: str | None, as_json: bool) -> None:
    from gpurun.commands.workflow import write_workflow

    written = write_workflow(folder, source)
    say(f"Wrote {written.path}. It compares: {', '.join(written.specs) or 'no spec yet'}.", stderr=as_json)
    if not written.source:
        say("Next: set SOURCE in it to the URL that pip installs gpurun from.", stderr=as_json)
    if as_json:
        print_json({"files": [str(written.path)], "source": written.source, "specs": written.specs})


@click.command()
@click.argument("template", type=TEMPLATE, default="minimal")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
@click.option("--list", "listing", is_flag=True, help="List the templates.")
@click.option(
    "--source", metavar="URL", help="For `github`: what pip installs gpurun from. Default: as this one was."
)
@json_option
def init(template: str, folder: Path, listing: bool, source: str | None, as_json: bool) -> None:
    """Write a working example, or with `github` a workflow for pull requests. Overwrites nothing.

    \b
    Examples:
      gpurun init
      gpurun init kernel my-study
      gpurun init github
      gpurun init --list
    """
    import shlex

    from gpurun.commands.init import describe_templates, write_template

    if listing:
        from gpurun.report.document import Facts

        found = describe_templates()
        if as_json:
            return print_json(found)
        show([Facts(list(found.items()))])
        return suggest_next("init", "kernel", "my-study")
    if template == "github":
        return _init_workflow(folder, source, as_json)
    if source is not None:
        raise click.UsageError("--source goes with `init github`.")
    written = write_template(template, folder)
    say("\n".join(f"Wrote {path}" for path in written.files), stderr=as_json)
    say(f"Next: gpurun apply {shlex.quote(str(written.spec))}", stderr=as_json)
    return (
        print_json({"spec": str(written.spec), "files": list(map(str, written.files))}) if as_json else None
    )


@click.command()
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True, type=click.Path(path_type=Path))
@override_options
@click.option(
    "--backend",
    metavar="NAME",
    type=BACKEND,
    help="Check against this backend instead of the spec's default.",
)
@click.option(
    "--partial",
    is_flag=True,
    help="For hooks and CI: required parameters and inputs may be missing, and files that are not whole "
    "specs are passed over.",
)
@json_option
def validate(
    specs: tuple[Path, ...],
    sets: tuple[str, ...],
    params_files: tuple[Path, ...],
    backend: str | None,
    partial: bool,
    as_json: bool,
) -> int:
    """Check specs, and report every mistake. Runs nothing.

    \b
    Examples:
      gpurun validate specs/softmax.yaml
      gpurun validate --partial specs/*.yaml
    """
    from gpurun.compiler.compile import Options, compile_request
    from gpurun.spec.recognising import is_spec_file

    request = Options({}, sets, params_files, backend, partial=partial, read_inputs=False)
    results, code = [], 0
    for path in specs:
        result = _Validation(str(path))
        try:
            if partial and path.is_file() and not is_spec_file(path):
                say(f"{path}: passed over, as not a whole spec", stderr=as_json)
                continue
            compile_request(path, request)
            say(f"{path}: valid", stderr=as_json)
        except BoundError as error:
            say(f"{path}: valid, but `plan` will refuse it: {error.message}", stderr=as_json)
            result = _Validation(str(path), warning=error.message)
        except GpurunError as error:
            say(str(error) if isinstance(error, SpecError) else f"{path}: {error}", stderr=True)
            result = _Validation(str(path), False, getattr(error, "problems", ()), error=error.message)
            code = code or error.exit_code
        results.append(result)
    if as_json:
        print_json({"valid": not code, "specs": results})
    return code


@click.command()
@json_option
def schema(as_json: bool) -> None:
    """Print the spec's JSON Schema, with the options of the installed backends.

    \b
    Example:
      gpurun schema > gpurun.schema.json
    """
    import json

    from gpurun.compiler.config import full_schema

    say(json.dumps(full_schema(), indent=2))


@click.command()
@click.argument("spec", type=click.Path(path_type=Path))
@override_options
@backend_option
@click.option(
    "--only", multiple=True, metavar="PHASE", type=PHASE, help="Only this phase or cell, with its needs."
)
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(path_type=Path), help="Save the plan for `apply`."
)
@click.option(
    "--compare/--no-compare",
    default=None,
    help="Price the spec on every backend. Default: if the plan is paid.",
)
@click.option(
    "--dockerfile",
    "image",
    is_flag=False,
    flag_value="",
    metavar="[IMAGE]",
    help="Print the Dockerfile of an image, or of a phase's image, instead.",
)
@json_option
def plan(
    spec: Path,
    sets: tuple[str, ...],
    params_files: tuple[Path, ...],
    backend: str | None,
    only: tuple[str, ...],
    output: Path | None,
    compare: bool | None,
    image: str | None,
    as_json: bool,
) -> None:
    """Show what would run, where, and the most that it can take. Offline, and changes nothing.

    \b
    Examples:
      gpurun plan specs/softmax.yaml --set dtype=float32
      gpurun plan specs/softmax.yaml --backend modal -o plan.json
      gpurun plan specs/softmax.yaml --compare
    """
    from gpurun.commands.plan import dockerfile_of, quotes, save_plan
    from gpurun.compiler.compile import compile_source
    from gpurun.report.plan import plan_parts, quote_parts

    compiled = compile_source(spec, sets=sets, params_files=params_files, backend=backend, only=only)
    if output is not None:
        save_plan(compiled, output)
    if image is not None:
        text = dockerfile_of(compiled, image)
        return print_json({"dockerfile": text}) if as_json else say(text.rstrip("\n"))
    if as_json:
        print_json(compiled)
    else:
        show(plan_parts(compiled))
    if compare or (compare is None and compiled.paid and not as_json):
        show(quote_parts(quotes(compiled)), stderr=as_json)
    if output is not None:
        say(f"Saved to {output}.", stderr=as_json)
    if not as_json:
        given = {
            "--set": sets,
            "--params": params_files,
            "--backend": [backend] if backend else [],
            "--only": only,
        }
        flags = [word for flag, values in given.items() for value in values for word in (flag, value)]
        suggest_next("apply", *([output] if output else [spec, *flags]))
    return None
