"""One measuring process's variants: loading each, and keeping it from reaching any other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from gpurun.analysis.stats import rounded
from gpurun.core.errors import GpurunError, UsageError
from gpurun.measure.frontends.variants import load_variant
from gpurun.measure.harness.messages import Board, Who
from gpurun.measure.torch.arguments import Loan
from gpurun.measure.torch.cores import let_threads_rest
from gpurun.measure.torch.global_state import Watch, apply_settings
from gpurun.measure.torch.guards import Spoiler
from gpurun.measure.torch.loading import LoadError, explain, load, show_traceback
from gpurun.measure.torch.memory import out_of_memory
from gpurun.measure.torch.patches import Namespaces, Patches
from gpurun.measure.torch.rejection import Rejected, Tainted
from gpurun.measure.torch.timers import synchronize
from gpurun.model.kinds.benchmark import Benchmark
from gpurun.model.kinds.oracle import Oracle, Variant
from gpurun.model.samples import Check, Device, case_label

_RESTLESS = (
    "threads that never sleep, as with OMP_WAIT_POLICY=active, kept the cores busy in another process's turn"
)


class CaseError(GpurunError):
    """`inputs` or `reference` failed, which is no variant's fault."""

    doing = ""


def too_large(error: BaseException) -> str | None:
    """Why a case does not fit in memory, if that is what the error means."""
    cause = error.__context__ if isinstance(error, CaseError) else error
    if cause is None or not out_of_memory(cause):
        return None
    doing = error.doing if isinstance(error, CaseError) else "the harness"
    return f"it does not fit in memory: {doing} ran into {explain(cause)}"


@dataclass
class Contender:
    """A variant on one case, and how it has fared so far."""

    who: Who
    variant: Variant
    function: Callable[..., Any] | None = None
    failure: Check | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    error: float | None = None
    details: Any = None
    calls: int = 0
    #: The seed of the last inputs that it got right, the host's time for that call, and its outputs' bytes.
    right_on: int | None = None
    seconds: float | None = None
    written: int = 0
    prepare: Callable[..., Any] | None = None
    #: Its own objects over the case's arguments.
    loan: Loan | None = None
    spoiler: Spoiler = field(default_factory=Spoiler)

    @property
    def check(self) -> Check:
        error = None if self.error is None else rounded(self.error)
        return self.failure or Check(True, error=error, details=self.details, settings=self.settings)


class Session:
    """What one process keeps from case to case."""

    def __init__(self, measure: Oracle, device: Device, board: Board) -> None:
        self.measure, self.device, self.board = measure, device, board
        self.notes: list[str] = []
        board.post("loading the oracle's functions")
        named = (measure.inputs, measure.reference, measure.check, measure.compare)
        trusted = [load(name) if name else None for name in named]
        self.inputs, self.reference, self.check, self.compare = trusted
        if not self.check and not (self.inputs and self.reference):
            raise UsageError("an oracle needs `inputs` and `reference`, or `check`")
        self.watch, self._names = Watch(cuda=device.kind == "cuda"), Namespaces(filter(None, trusted))
        #: Returns once the device is idle, on every stream.
        self.wait: Callable[[], None] = synchronize if device.kind == "cuda" else lambda: None
        self._on_import: dict[str, tuple[dict[str, Any], Patches]] = {}
        self._patches: dict[Who, Patches] = {}
        self._shown: set[Who] = set()

    def end_case(self) -> None:
        """Free what a case took outside this process."""

    def close(self) -> None:
        """End the processes that it has started beside this one."""

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def give_way(self) -> None:
        """Leave the device as idle for another process's call as it is for one of this process."""
        self.wait()
        timed_on_cores = self.device.kind == "cpu" and isinstance(self.measure, Benchmark)
        if timed_on_cores and _RESTLESS not in self.notes and not let_threads_rest():
            self.note(_RESTLESS)

    @contextmanager
    def trusted(self, doing: str, case: Mapping[str, Any]) -> Iterator[None]:
        """Run `inputs` or the reference, as no variant has left them."""
        self.board.post(f"running {doing}")
        try:
            self._names.constants.hand_to(None)
            yield
            self.wait()
        except Exception as error:
            if not isinstance(error, GpurunError) and not out_of_memory(error):
                show_traceback(error)
            cause = f": {error.message}" if isinstance(error, GpurunError) else f" raised {explain(error)}"
            failure = CaseError(f"on {case_label(case)}, {doing}{cause}")
            failure.doing = doing
            raise failure from None
        finally:
            self._names.take_back(undo=False)
            self.watch.take_back()
            self.watch.accept()

    @contextmanager
    def patched(self, who: Who) -> Iterator[None]:
        """With the names that this variant has rebound, which nobody else sees."""
        known = self._patches.get(who, {})
        self._names.constants.hand_to(who)
        self._names.apply(known)
        try:
            yield
        finally:
            try:
                self.watch.inspect_timers()
            finally:
                self._patches[who] = self._names.take_back()
            if self._patches[who].keys() - known.keys() and (
                names := self._names.functions(self._patches[who])
            ):
                self.note(f"{who.name} replaces {', '.join(names[:4])}; that held for it alone")

    @contextmanager
    def its_way(self, contender: Contender, *, patched: bool = True) -> Iterator[None]:
        """Run a variant's code under its own settings."""
        apply_settings(contender.settings)
        try:
            with self.patched(contender.who) if patched else nullcontext():
                yield
                self.wait()
        finally:
            contender.settings |= self.watch.take_back()
            self.watch.inspect()

    @contextmanager
    def blaming(self, contender: Contender, doing: str, repeat: str | None = None) -> Iterator[None]:
        """Hold against a variant whatever goes wrong."""
        usual = contender.seconds if contender.calls > 2 else None
        self.board.post(doing, contender.who, repeat, usual)
        try:
            yield
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            self._fail(contender, error, doing, repeat)

    @contextmanager
    def turn(self, contender: Contender, doing: str, repeat: str | None = None) -> Iterator[None]:
        with self.blaming(contender, doing, repeat), self.its_way(contender):
            yield

    def _fail(self, contender: Contender, error: BaseException, doing: str, repeat: str | None) -> None:
        if not isinstance(error, Rejected):
            if contender.who.role == "variant" and contender.who not in self._shown:
                self._shown.add(contender.who)
                show_traceback(error.__cause__ or error if isinstance(error, LoadError) else error)
            if isinstance(error, LoadError):
                error = Rejected("load", error.message)
            else:
                error = Rejected("error", f"while {doing} it raised {explain(error)}")
        contender.failure = Check(False, error.cause, error.reason, error.element, repeat)
        contender.function = None
        try:
            self.wait()
        except RuntimeError:
            # After a fault on the device, such as an illegal address, every CUDA call of the process fails.
            raise Tainted(contender.who, Check(False, "crash", error.reason, repeat=repeat)) from None
        if error.cause in ("out_of_bounds", "tampering"):
            raise Tainted(contender.who, contender.failure)

    def load(self, who: Who, variant: Variant) -> Contender:
        """A contender whose function is the variant's `call`, its `setup`, or a `CudaFunction`."""
        reference = variant.function
        # What importing a file does to torch holds for all of its variants, on every case.
        settings, patches = self._on_import.setdefault(reference.rpartition(":")[0], ({}, {}))
        before = self._patches[who] = patches | self._patches.get(who, {})
        contender = Contender(who, variant, settings=dict(settings))
        with self.turn(contender, "loading"):
            contender.prepare = load(variant.prepare) if variant.prepare else None
            contender.function = load_variant(variant, self.device)
        settings |= contender.settings
        patches |= {
            key: one for key, one in self._patches[who].items() if key not in before or before[key] is not one
        }
        return contender
