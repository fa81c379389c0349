"""One revision's process. It calls its variants just as the measuring process does its own.

It runs nothing of the oracle: each draw of the inputs comes to it with its answer.
"""

from __future__ import annotations

import gc
import inspect
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gpurun.measure.frontends.arrays import JaxCall
from gpurun.measure.harness.child import forget_case
from gpurun.measure.harness.messages import Board, Who
from gpurun.measure.revisions.peer import Peer
from gpurun.measure.torch.answers.answer import Answer
from gpurun.measure.torch.arguments import Arguments
from gpurun.measure.torch.checks import as_checked
from gpurun.measure.torch.device import keep_freed_memory, open_device
from gpurun.measure.torch.loading import SourceLog, load
from gpurun.measure.torch.nests import Values, tensors_in
from gpurun.measure.torch.session import Contender, Session
from gpurun.measure.torch.timers import DeviceTimer, Timer, make_timer
from gpurun.measure.torch.trial import Trial
from gpurun.model.kinds.oracle import Oracle, Variant
from gpurun.model.revisions import sources_folder

#: What the two processes keep alike of a contender.
STATE = ("failure", "settings", "error", "calls", "right_on", "seconds", "written")


def state_of(contender: Contender) -> dict[str, Any]:
    return {name: getattr(contender, name) for name in STATE}


def notes_of(run: Any) -> dict[str, Any]:
    """What a way of making a call writes its findings into."""
    held = run.keywords if isinstance(run, partial) else {"run": run}
    return {key: value for key, value in held.items() if not isinstance(value, Session | None)}


def generators(kind: str) -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators[:1] if kind == "cuda" else ())]


def elsewhere(*values: Any, **keywords: Any) -> None:
    """Stands for a function that the other process has."""
    raise AssertionError("this function is in another process")


class _ToldTrial(Trial):
    def __init__(self, session: Session, case: Mapping[str, Any], seed: int, *told: Any) -> None:
        self.told: tuple[Values, Answer | None] = (told[0], told[1])
        super().__init__(session, case, seed, solve=told[1] is not None)

    def draw(self, seed: int) -> Values:
        return self.told[0]

    def _work_out(self) -> Answer:
        assert self.told[1]
        return self.told[1]


class _Twin:
    """Each public method is an order."""

    def __init__(self, line: socket.socket, board: Board, label: str) -> None:
        self._board, self._label, self._log = board, label, SourceLog()
        self.peer = Peer(line, self._obey, named=self._named, importing=self._import_inputs)
        self._trials: dict[int, _ToldTrial] = {}
        #: With its function, which a failure takes from it and a second chance gives back.
        self._contenders: list[tuple[Contender, Any]] = []
        self._timer: Timer | None = None

    def _obey(self, order: str, *arguments: Any) -> Any:
        return getattr(self, order)(*arguments)

    def _named(self, name: tuple[Any, ...]) -> Any:
        if name[0] == "timer":
            self._timer = self._timer or make_timer(self._session.device, *name[1:])
            return self._timer
        return self._session if name[0] == "session" else self._compare

    def _compare(self, *values: Any, **keywords: Any) -> Any:
        return self.peer.ask("compare", values, keywords)

    def _import_inputs(self) -> None:
        """An argument's class is this revision's own of that name, as its variants expect."""
        load(self._session.measure.inputs or "")

    def open(
        self, measure: Oracle, gpu_uuid: str | None, parameters: list[str], env: Mapping[str, str]
    ) -> str:
        os.environ.update({**env, **os.environ})
        device, stand_in = open_device(gpu_uuid), f"{__name__}:elsewhere"
        if device.kind == "cpu":
            keep_freed_memory()
        # A `cuda` variant's arguments are matched with the reference's by name.
        vars(elsewhere)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in parameters]
        )
        named: dict[str, Any] = {
            key: getattr(measure, key) and stand_in for key in ("inputs", "reference", "check")
        }
        self._session = Session(replace(measure, compare=None, **named), device, self._board)
        self._session.measure = measure
        return device.torch

    def show(
        self, number: int, case: Mapping[str, Any], seed: int, drawn: Values, answer: Answer | None
    ) -> None:
        if number not in self._trials:
            self._trials[number] = _ToldTrial(self._session, case, seed, drawn, answer)
        else:
            self._trials[number].told = drawn, answer
            self._trials[number].redraw(seed, solve=answer is not None)
        self._session.give_way()

    def _kept(self, contender: Contender) -> tuple[int, dict[str, Any]]:
        self._contenders.append((contender, contender.function))
        return len(self._contenders) - 1, state_of(contender)

    def enter(
        self, number: int, who: Who, variant: Variant, decoy: Values | None
    ) -> tuple[int, dict[str, Any]]:
        contender = self._trials[number].enter(who, variant, decoy)
        return self._kept(contender)

    def call(
        self,
        number: int,
        handle: int,
        state: dict[str, Any],
        moved: bool,
        looks: bool,
        options: dict[str, Any],
    ) -> tuple[dict[str, Any], Any]:
        """The contender's state afterwards, and what the runner has noted."""
        trial, (contender, function) = self._trials[number], self._contenders[handle]
        vars(contender).update(state, function=function)
        run = options.get("run")
        noted = notes_of(run)
        if "watch" in noted:
            noted["watch"].traced = isinstance(self._timer, DeviceTimer) and isinstance(function, JaxCall)
        if moved:
            options["arguments"] = Arguments(trial.arguments.originals)
            trial.arguments.spoil()
        if looks:
            options["look"] = self._look
        gc.disable()
        try:
            trial.call(contender, **options)
            self._session.give_way()
        finally:
            gc.collect(0)
            gc.enable()
        return state_of(contender), noted

    def _look(self, result: Any, found: Mapping[Any, Any]) -> None:
        self.peer.ask("look", result if self._session.measure.compare else None, found)

    def load(self, who: Who, variant: Variant) -> tuple[int, dict[str, Any]]:
        """For a `check`, which chooses the arguments."""
        contender = self._session.load(who, variant)
        return self._kept(contender)

    def apply(self, handle: int, case: Any, values: Any, keywords: Any, states: list[torch.Tensor]) -> Any:
        """The result, the arguments as the call left them, and the generators' states."""
        contender, own = self._contenders[handle][0], generators(self._session.device.kind)
        for generator, state in zip(own, states, strict=True):
            generator.set_state(state)
        with self._session.its_way(contender, patched=False):
            result = as_checked(self._session, contender, case)(*values, **keywords)
        return result, tensors_in((values, keywords)), [generator.get_state() for generator in own]

    def end_case(self) -> tuple[dict[str, str], dict[str, str], list[str]]:
        """The sources and libraries that it has loaded, under the run's names for them, and its notes."""
        self._trials, self._contenders = {}, []
        forget_case()
        sources, libraries = self._log.news()
        folder, mark = (f"{sources_folder(self._label)}/", f"@{self._label}") if self._label else ("", "")
        return (
            {f"{folder}{path}": sha256 for path, sha256 in sources.items()},
            {f"{name}{mark}": sha256 for name, sha256 in libraries.items()},
            self._session.notes,
        )


def serve(line: socket.socket, board: int, label: str) -> None:
    with suppress(EOFError):
        _Twin(line, Board(board), label).peer.serve()
