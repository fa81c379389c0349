"""Phases: what each inherits, what it needs, and its cells.

A key is read once for a phase, and again for each cell only if its templates use the matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gpurun.core.errors import ExpressionError
from gpurun.core.expressions import Reference, evaluate, parse
from gpurun.core.phase import Expectation, Hardware, Image, Phase, Retries
from gpurun.core.records import encode
from gpurun.core.values import suggest
from gpurun.spec import grids, measures, scalars
from gpurun.spec.names import MACHINE, NEED, PARALLELISM, references
from gpurun.spec.nodes import Node
from gpurun.spec.reader import INVALID, Reader
from gpurun.spec.resources import build_hardware, build_image, inner_path
from gpurun.spec.schema import definition

KINDS = ("run", "oracle", "benchmark", "profile")
MAX_PLAN_BYTES = 128 << 20
#: What each phase and cell adds to the budget for expanding a spec.
_STEPS_PER_CELL = 250
_INHERITED = ("image", "hardware", "backend", "matrix")
_RESERVED = {f"GPURUN_{name}" for name in ("OUT", "NEEDS", "CHECKPOINT", "STARTED", "SECRETS")}

Fields = dict[str, Any]


@dataclass
class Context:
    """What a spec's phases share, and what reading them collects."""

    root: Node
    reader: Reader
    #: Each phase's node, by name.
    nodes: Mapping[str, Node]
    inputs: Mapping[str, Any]
    default_backend: str
    images: dict[str, Image] = field(default_factory=dict)
    hardware: dict[str, Hardware] = field(default_factory=dict)
    needed_files: dict[str, Node] = field(default_factory=dict)
    named_backends: dict[str, Node] = field(default_factory=dict)
    plan_bytes: int = 0

    @cached_property
    def later(self) -> dict[str, Any]:
        phases = dict.fromkeys(self.nodes, NEED)
        return {
            "inputs": dict.fromkeys(self.inputs),
            "run": {"id": None},
            "machine": MACHINE,
            "phases": phases,
        }


class Group:
    """One phase as written."""

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context, self.rule = name, context, definition("phase")
        self.reader = context.reader.knowing(**context.later)
        self.reader.budget.steps += _STEPS_PER_CELL
        self.node = context.nodes[name]
        self.kind = self._kind(self.reader.keys(self.node, self.rule))
        self.oracle = self._oracle()
        #: Where `env`, `pass_env` and `secrets` come from. Later ones win.
        self.layers = [context.root, *filter(None, [self.oracle]), self.node]
        if self.oracle:
            inherited = {key: node for key in _INHERITED if (node := self.oracle.get(key))}
            self.node = self.node.holding("map", inherited | self.node.value)
        self.matrix = self._grid("matrix", self.reader, grids.MAX_CELLS)
        #: The groups that it needs, each with the place that says so.
        self.needs: dict[str, Node] = {}

    def _kind(self, known: Mapping[str, Node]) -> str:
        kinds = [kind for kind in KINDS if self.node.get(kind)]
        if len(kinds) > 1:
            second = self.node.at(kinds[1])
            self.reader.complain(second.key or second, f"a phase has `{kinds[0]}` or `{kinds[1]}`, not both")
        elif not kinds and self.node.kind == "map" and len(known) == len(self.node.value):
            message = f"the phase {self.name!r} needs one of `run`, `oracle`, `benchmark` and `profile`"
            self.reader.problems.add(self.node.key or self.node, message)
        return next(iter(kinds), "run")

    def _oracle(self) -> Node | None:
        if self.kind not in ("benchmark", "profile"):
            return None
        name = self.reader.get(self.node.at(self.kind), "oracle", definition(self.kind))
        oracles = [other for other, node in self.context.nodes.items() if node.get("oracle")]
        if name is not None and name not in oracles:
            message = f"there is no oracle phase {name!r}"
            self.reader.complain(self.node.at(self.kind, "oracle"), message, suggest(name, oracles))
        return self.context.nodes[name] if name in oracles else None

    def _grid(self, key: str, reader: Reader, limit: int) -> Any:
        """None if the key is unset, and INVALID if it is wrong."""
        if (node := self.node.get(key)) is None:
            return None
        before = reader.problems.count
        grid = reader.read(node, self.rule[key])
        if grid is None or grid is INVALID or reader.problems.count > before:
            return grid and INVALID
        return grid if grids.check_grid(grid, node, reader, limit) else INVALID

    @property
    def size(self) -> int:
        return 1 if self.matrix in (None, INVALID) else grids.size(self.matrix)

    def cells(self) -> Iterator[Phase]:
        """Their `needs` are complete only once all have been read."""
        problems = self.reader.problems
        steps = self._steps()
        self._implied_needs()
        if self.matrix in (None, INVALID):
            if self.matrix is INVALID:  # The keys that do not use it can still be checked.
                steps = [(step, axes) for step, axes in steps if axes == ()]
            fields = {key: value for step, _ in steps for key, value in step(self.reader).items()}
            yield self._counted(Phase(self.name, self.name, **self._completed(fields)), 1)
            return
        shared = {
            key: value for step, axes in steps if axes == () for key, value in step(self.reader).items()
        }
        varying = [(step, axes, {}) for step, axes in steps if axes != ()]
        scope = dict(self.reader.scope)
        reader, before = replace(self.reader, scope=scope), problems.count
        for number, cell in enumerate(grids.points(self.matrix)):
            scope["matrix"], fields = cell, dict(shared)
            reader.budget.steps += _STEPS_PER_CELL
            for step, axes, seen in varying:
                if axes is None or len(axes) == len(cell):
                    fields |= step(reader)
                else:
                    key = repr([cell.get(axis, INVALID) for axis in axes])
                    fields |= seen.get(key) or seen.setdefault(key, step(reader))
            phase = Phase(grids.cell_name(self.name, cell), self.name, matrix=cell, **self._completed(fields))
            yield (
                phase if number % 64 else self._counted(phase, min(64, self.size - number), first=not number)
            )
            if problems.count > before:
                return

    def _counted(self, phase: Phase, cells: int, *, first: bool = False) -> Phase:
        size = len(encode(phase)) if self.reader.problems.count == 0 else 0
        self.context.plan_bytes += size * cells
        if max(self.context.plan_bytes, size * self.size * first) > MAX_PLAN_BYTES:
            message = f"the plan would be over the limit of {MAX_PLAN_BYTES >> 20} MiB"
            self.reader.problems.stop(
                (self.node.key or self.node).problem(message, "Move scripts into files.")
            )
        return phase

    def _completed(self, fields: Fields) -> Fields:
        fields["needs"] = (
            self._sorted_needs if len(self.needs) == len(self._sorted_needs) else self._sort_needs()
        )
        fields["kind"] = self.kind
        return fields

    _sorted_needs: tuple[str, ...] = ()

    def _sort_needs(self) -> tuple[str, ...]:
        self._sorted_needs = tuple(sorted(self.needs))
        return self._sorted_needs

    def _steps(self) -> list[tuple[Callable[[Reader], Fields], tuple[str, ...] | None]]:
        """Each step with the axes that it reads. None: it may read any."""
        own, environment = self.node.get, self._environment_nodes()
        work = [own(self.kind), self.oracle and self.oracle.get("oracle"), own("candidates"), own("expect")]
        table: list[tuple[Callable[[Reader], Fields], list[Node | None]]] = [
            (self._work, work),
            (self._environment, [*environment, own("candidates")]),
            (self._image, [own("image"), self.context.root.get("images")]),
            (self._hardware, [own("hardware"), self.context.root.get("hardware")]),
            (self._settings, [node for key, node in self.node.entries().items() if key in _SETTINGS]),
        ]
        if self.matrix is None:
            return [(step, ()) for step, _ in table]
        steps = []
        for step, nodes in table:
            paths = [path for path, _ in self._uses(filter(None, nodes)) if path[0] == "matrix"]
            steps.append(
                (step, tuple({path[1] for path in paths}) if all(path[1:] for path in paths) else None)
            )
        return steps

    def _environment_nodes(self) -> list[Node]:
        """Those that count: a variable that a later layer sets again does not."""
        envs = [env for layer in self.layers if (env := layer.get("env"))]
        values = {name: node for env in envs for name, node in env.entries().items()}
        names = [node for layer in self.layers for key in ("pass_env", "secrets") if (node := layer.get(key))]
        return [*values.values(), *names, *(env for env in envs if env.kind != "map")]

    def _uses(self, nodes: Any) -> Iterator[tuple[Reference, Node]]:
        """What templates and bare expressions in these nodes refer to."""
        for node in nodes:
            key = node.key.value if node.key else None
            if key in ("when", "expect", "bytes", "flops") and node is not None:
                yield from references(node, expression=True)
            if node.kind == "map":
                yield from self._uses(
                    child for name, child in node.value.items() if not name.startswith("x-")
                )
            else:
                yield from references(node)

    def _implied_needs(self) -> None:
        oracle = self.oracle.at("oracle") if self.oracle else None
        nodes = [node for key in (self.kind, "when", "expect") if (node := self.node.get(key))]
        if oracle and self.oracle and self.oracle.key:
            self.needs[self.oracle.key.value] = self.node.at(self.kind, "oracle")
            taken = ["variants", *([] if self.node.at(self.kind).get("cases") else ["cases"])]
            nodes += [node for key in taken if (node := oracle.get(key))]
        for path, node in self._uses([*nodes, *self._environment_nodes()]):
            if path[0] != "phases":
                continue
            if not path[1:]:
                if not self.node.get("needs"):
                    self.reader.complain(node, "a phase that is chosen by an expression has to be in `needs`")
            elif path[1].partition("[")[0] == self.name:
                hint = "Its own folder is $GPURUN_OUT, and its own metrics are `metrics` in `expect`."
                self.reader.problems.add(node, f"the phase {self.name!r} would need itself", hint, "phases")
            elif path[1].partition("[")[0] in self.context.nodes:
                self.needs.setdefault(path[1].partition("[")[0], node)
                self.mentions.append((path, node))

    @cached_property
    def mentions(self) -> list[tuple[Reference, Node]]:
        """Its uses of `phases.X`, which can be checked in full only when every cell is known."""
        return []

    def _with_candidates(self, reader: Reader) -> tuple[Reader, tuple[Mapping[str, Any], ...]]:
        grid = self._grid("candidates", reader, grids.MAX_CANDIDATES)
        if grid is None:
            return reader, ()
        if grid is INVALID:
            return reader.knowing(candidate=None), ()
        shapes = tuple(grids.points(grid))
        reader.spend(self.node.at("candidates"), len(shapes))
        keys = dict.fromkeys([*PARALLELISM, *(key for shape in shapes for key in shape)])
        return reader.knowing(candidate=keys), shapes

    def _work(self, reader: Reader) -> Fields:
        reader, candidates = self._with_candidates(reader)
        fields: Fields = {"candidates": candidates}
        node, needed = self.node.at(self.kind), self.context.needed_files
        names: dict[str, Any] = {"metrics": None, "case": None, "results": None}
        if self.kind == "run":
            fields["run"] = reader.get(self.node, "run", self.rule, "true")
            if (isinstance(fields["run"], str) and not fields["run"].strip()) or fields["run"] == ():
                reader.complain(node, "`run` is empty")
        elif self.kind == "oracle":
            fields["measure"] = measures.read_oracle(node, reader, needed)
        elif self.oracle:
            oracle = measures.read_oracle(self.oracle.at("oracle"), reader, needed)
            fields["measure"] = measure = measures.read_user(node, self.kind, oracle, reader)
            if self.kind == "benchmark" and measure.variants:
                names |= {
                    "case": measures.case_keys(measure.cases),
                    "results": dict.fromkeys(measure.variants),
                }
        if self.node.get("expect"):
            written = reader.knowing(**names).get(self.node, "expect", self.rule, [])
            fields["expect"] = tuple(
                Expectation(item)
                if isinstance(item, str)
                else Expectation(item.get("that", ""), item.get("when"))
                for item in (written if isinstance(written, list) else [written])
            )
        return fields

    def _environment(self, reader: Reader) -> Fields:
        reader, _ = self._with_candidates(reader)
        rule = self.rule["env"]
        entries: dict[str, Node] = {}
        for layer in self.layers:
            if (node := layer.get("env")) is not None:
                try:
                    entries |= reader.keys(reader.expand(node), rule)
                except ExpressionError as error:
                    reader.complain(node, error.message, error.remedy)
        values = {name: reader.read(node, rule[name]) for name, node in entries.items()}
        env = {name: value for name, value in values.items() if isinstance(value, str)}
        handed = {
            key: {
                name: layer.at(key) for layer in self.layers for name in reader.get(layer, key, self.rule, ())
            }
            for key in ("pass_env", "secrets")
        }
        for name, node in (entries | handed["pass_env"] | handed["secrets"]).items():
            if name in _RESERVED:
                reader.complain(node.key or node, f"{name} is set by gpurun")
            elif name in env and name in handed["secrets"]:
                reader.complain(
                    entries[name], f"{name} is a secret, so its value does not belong in the spec"
                )
        passed = handed["pass_env"].keys() - handed["secrets"].keys()
        return {"env": env, "pass_env": tuple(sorted(passed)), "secrets": tuple(sorted(handed["secrets"]))}

    def _resource(self, key: str, section: str, reader: Reader) -> tuple[str, Mapping[str, Any], Node]:
        """The name under which the plan keeps it, its values, and where they are written."""
        named = self.context.root.at(section) if self.context.root.get(section) else None
        node = self.node.get(key)
        name = reader.get(self.node, key, self.rule, "default")
        if isinstance(name, dict):
            name, values = f"phase:{self.name}", name
        else:
            node = named.get(name) if named else None
            if node is None and name != "default" and not (named and name in named.entries()):
                hint = suggest(name, named.entries() if named else ()) or f"Define it under `{section}`."
                reader.complain(self.node.at(key), f"there is no {key} named {name!r}", hint)
            values = reader.read(node, definition(key)) if node else {}
        node = node or self.node
        if "matrix" in reader.scope and node is not self.node:
            used = [path for path, _ in references(node) if path[0] == "matrix"]
            cell = reader.scope["matrix"]
            axes = {axis: cell[axis] for axis in sorted(cell) if any(p[1:2] in ((), (axis,)) for p in used)}
            name = grids.cell_name(name, axes) if axes else name
        return name, values if isinstance(values, dict) else {}, node

    def _image(self, reader: Reader) -> Fields:
        name, values, node = self._resource("image", "images", reader)
        if name not in self.context.images:
            self.context.images[name] = build_image(values, node, reader, self.context.needed_files)
        return {"image": name}

    def _hardware(self, reader: Reader) -> Fields:
        name, values, node = self._resource("hardware", "hardware", reader)
        if name not in self.context.hardware:
            self.context.hardware[name] = build_hardware(values, node, reader)
        return {"hardware": name}

    def _settings(self, reader: Reader) -> Fields:
        node = self.node
        values = {key: reader.get(node, key, self.rule) for key in node.entries() if key in _SETTINGS}
        fields = {key: value for key, value in values.items() if value is not None}
        for name in fields.pop("needs", ()):
            place = node.at("needs").having(name)
            if name in self.context.nodes:
                self.needs.setdefault(name, place)
            else:
                reader.complain(place, f"there is no phase {name!r}", suggest(name, self.context.nodes))
        if "backend" in fields:
            self.context.named_backends.setdefault(fields["backend"], node.at("backend"))
        fields.setdefault("backend", self.context.default_backend)
        if isinstance(retries := fields.get("retries", 0), int):
            retries = {"count": retries}
        fields["retries"] = Retries(retries.get("count", 0), tuple(sorted(set(retries.get("only", ())))))
        globs = [
            inner_path(glob, node.at("outputs").having(glob), reader) for glob in fields.get("outputs", ())
        ]
        fields["outputs"] = tuple(filter(None, globs))
        if fields.get("timeout") == 0:
            reader.complain(
                node.at("timeout"), "`timeout` has to be more than 0", "Leave it out for no limit."
            )
        if fields.get("cache") and self.kind == "benchmark":
            reader.complain(node.at("cache"), "a benchmark is never cached: its result is a measurement")
        if "signature" in fields and not node.get("candidates"):
            reader.complain(
                node.at("signature"), "`signature` describes `candidates`, and this phase has none"
            )
        if "when" in fields:
            _check_condition(fields["when"], node.at("when"), reader)
        return fields


_SETTINGS = (
    "needs",
    "backend",
    "timeout",
    "retries",
    "signature",
    "when",
    "allow_failure",
    "outputs",
    "cache",
)


def _check_condition(source: str, node: Node, reader: Reader) -> None:
    expression = parse(source)
    if not expression.roots <= reader.scope.keys() or reader.unsure:
        return
    try:
        value = evaluate(source, reader.scope)
    except ExpressionError as error:
        reader.complain(node, error.message, error.remedy)
        return
    if isinstance(value, str) and scalars.as_boolean(value) is False:
        hint = "Give the parameter `type: boolean`, or write true and false."
        reader.complain(node, f"this is the text {value!r}, which counts as true", hint)
