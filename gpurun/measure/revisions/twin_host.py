"""The measuring process's side: it has the oracle, and passes a revision's calls to its twin."""

from __future__ import annotations

import inspect
import os
import pickle
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import torch

from gpurun.core.errors import GpurunError, UsageError
from gpurun.measure.harness.messages import Board, Message, Who
from gpurun.measure.revisions.peer import Peer
from gpurun.measure.revisions.twin import elsewhere, generators, notes_of, state_of
from gpurun.measure.torch.loading import explain
from gpurun.measure.torch.memory import differs, pieces
from gpurun.measure.torch.nests import Values, tensors_in
from gpurun.measure.torch.rejection import Tainted
from gpurun.measure.torch.session import Contender, Session
from gpurun.measure.torch.timers import DeviceTimer, HostTimer
from gpurun.measure.torch.trial import Runner, Trial, Viewer
from gpurun.model.kinds.oracle import Variant
from gpurun.model.request import Request
from gpurun.model.revisions import side_name, unmarked
from gpurun.model.samples import Check, Device

#: Set for the later processes of a benchmark only.
_INHERITED = ("TORCHINDUCTOR_COMPILE_THREADS",)


class _Link:
    """The way to one twin, which ends when this is closed or this process does."""

    def __init__(self, session: HostSession, label: str, parent: int) -> None:
        self._session, self.name = session, side_name(label)
        self._line, theirs = socket.socketpair()
        leash, self._leash = os.pipe()
        with theirs, socket.socket(fileno=os.dup(parent)) as orders, suppress(ConnectionError):
            socket.send_fds(orders, [b"."], [theirs.fileno(), leash, session.board.descriptor])
        os.close(leash)
        self._peer = Peer(self._line, self._obey, self._name_of)
        self.look: Viewer | None = None

    def _name_of(self, value: Any) -> tuple[Any, ...] | None:
        session = self._session
        if isinstance(value, (DeviceTimer, HostTimer)):
            return "timer", getattr(session.measure, "mode", None), value.floor_us
        if value is session:
            return ("session",)
        return ("compare",) if value is not None and value is session.compare else None

    def _obey(self, order: str, first: Any, second: Any) -> Any:
        if order == "look":
            return self.look and self.look(first, second)
        assert self._session.compare
        return self._session.compare(*first, **second)

    def ask(self, who: Who | None, order: str, *arguments: Any) -> Any:
        try:
            return self._peer.ask(order, *arguments)
        except EOFError:
            step = self._session.board.read()
            if who is None:
                raise GpurunError(f"the process of {self.name} has ended; its log says why") from None
            raise Tainted(
                who, Check(False, "crash", f"its process died while {step.doing}", repeat=step.repeat)
            ) from None

    def close(self) -> None:
        """Returns once it has gone, since ending a CUDA context stalls the card."""
        os.close(self._leash)
        with self._line, suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
            self._line.recv(1)


class _Away(Contender):
    """A contender that lives in a twin."""

    link: _Link
    handle: int

    def adopt(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, function=None if state["failure"] else elsewhere)


def _away(link: _Link, who: Who, variant: Variant, order: str, *arguments: Any) -> _Away:
    contender = _Away(who, variant)
    contender.link = link
    contender.handle, state = link.ask(who, order, *arguments)
    contender.adopt(state)
    return contender


class HostSession(Session):
    def __init__(
        self, request: Request, device: Device, board: Board, tell: Callable[[Message], None]
    ) -> None:
        super().__init__(request.measure, device, board)
        self._tell, self.numbers = tell, count()
        parameters: list[str] = []
        with suppress(ValueError, TypeError):
            parameters = list(inspect.signature(self.reference or elsewhere).parameters)
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self.links: dict[str, _Link] = {}
        for label, launch in request.revisions.items():
            assert launch.parent is not None
            board.post(f"starting the process of {side_name(label)}")
            link = self.links[label] = _Link(self, label, launch.parent)
            version = link.ask(None, "open", self.measure, request.gpu_uuid, parameters, env)
            if version != device.torch:
                self.note(f"revision {label} has torch {version}, and the working tree {device.torch}")
        # By identity, since the revisions' variants are equal, and a fault borrows one under its own name.
        self._homes = {id(variant): unmarked(name)[1] for name, variant in self.measure.variants.items()}

    def link_of(self, who: Who, variant: Variant) -> _Link | None:
        # A tuned variant is made anew for each case, so there the name has to say.
        return self.links.get(self._homes.get(id(variant), unmarked(who.name)[1]) or "")

    def load(self, who: Who, variant: Variant) -> Contender:
        """A twin's variant comes this way only for a `check`, which calls it with arguments of its own."""
        if (link := self.link_of(who, variant)) is None:
            return super().load(who, variant)
        contender = _away(link, who, variant, "load", who, variant)
        own = generators(self.device.kind)

        def call(case: Mapping[str, Any], /, *values: Any, **keywords: Any) -> Any:
            states = [generator.get_state() for generator in own]
            result, left, states = link.ask(who, "apply", contender.handle, case, values, keywords, states)
            for generator, state in zip(own, states, strict=True):
                generator.set_state(state)
            with torch.no_grad():
                for mine, theirs in zip(tensors_in((values, keywords)), left, strict=False):
                    if pieces(mine) and mine.shape == theirs.shape and differs(mine, theirs):
                        mine.copy_(theirs)
            return result

        def set_up(*values: Any, **case: Any) -> Callable[..., Any]:
            return partial(call, case)

        contender.function = contender.function and (set_up if variant.setup else set_up())
        return contender

    def end_case(self) -> None:
        for link in self.links.values():
            sources, libraries, notes = link.ask(None, "end_case")
            self._tell(Message(sources=sources, libraries=libraries, notes=tuple(notes)))

    def close(self) -> None:
        for link in self.links.values():
            link.close()


class HostTrial(Trial):
    session: HostSession

    def __init__(self, session: HostSession, case: Mapping[str, Any], seed: int, **options: Any) -> None:
        super().__init__(session, case, seed, **options)
        self._number = next(session.numbers)
        self._show()

    def _show(self) -> None:
        told = self._number, self.case, self.seed, self.arguments.originals, self.answer
        for link in self.session.links.values():
            self.session.board.post(f"passing the inputs to {link.name}")
            try:
                link.ask(None, "show", *told)
            except (pickle.PicklingError, AttributeError, TypeError, ImportError) as error:
                raise UsageError(
                    f"the inputs cannot be passed to {link.name}: {explain(error)}. They have to "
                    "be picklable, and their classes and functions have to exist there too."
                ) from None

    def redraw(self, seed: int, *, solve: bool = True) -> bool:
        if drawn := super().redraw(seed, solve=solve):
            self._show()
        return drawn

    def enter(self, who: Who, variant: Variant, decoy: Values | None = None) -> Contender:
        if (link := self.session.link_of(who, variant)) is None:
            return super().enter(who, variant, decoy)
        return _away(link, who, variant, "enter", self._number, who, variant, decoy)

    def call(self, contender: Contender, run: Runner | None = None, **options: Any) -> bool:
        options |= {"run": run} if run else {}
        if not isinstance(contender, _Away):
            return super().call(contender, **options)
        if contender.function is None:
            return False
        link, moved = contender.link, options.pop("arguments", None) is not None
        link.look = options.pop("look", None)
        self.session.give_way()
        order = self._number, contender.handle, state_of(contender), moved, link.look is not None, options
        state, noted = link.ask(contender.who, "call", *order)
        contender.adopt(state)
        for key, mine in notes_of(run).items():
            if isinstance(mine, list):
                mine[:] = noted[key]
            else:
                vars(mine).update(vars(noted[key]))
        return contender.failure is None
