"""Decides which job starts next, and what becomes of the phases of one that has ended."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gpurun.backends.base import Backend
from gpurun.core.digests import FileEntry, digest_bytes
from gpurun.core.errors import BoundError
from gpurun.core.frozen import frozen
from gpurun.engine.bindings import poll_interval
from gpurun.engine.budget import Allowance, Batch, Budget
from gpurun.engine.collector import Collector, Downloads
from gpurun.engine.delivery import output_file
from gpurun.engine.dispatch import Dispatch, JobEnd
from gpurun.engine.packer import Packer
from gpurun.engine.recorder import Local, Recorder, go_file
from gpurun.engine.retries import Retrier
from gpurun.engine.shortages import Shortage
from gpurun.engine.sweeps import Sweeps
from gpurun.evidence.journal import JobRecord
from gpurun.evidence.ledger import Ledger
from gpurun.model.phase import Phase
from gpurun.model.reasons import TIME_LIMIT, because, from_error
from gpurun.model.receipt import Receipt
from gpurun.plan.model import PlannedJob
from gpurun.store.cache import Cache
from gpurun.store.catalog import Catalog
from gpurun.store.home import Home

_TICK = 0.1


def job_prefix(home: Home, run_id: str) -> str:
    """A job's name is this and a number, so a name alone tells whose it is."""
    return f"gr-{home.owner}-{digest_bytes(run_id.encode())[:10]}"


@frozen
class _Active:
    dispatch: Dispatch
    #: None: an earlier process started it.
    planned: PlannedJob | None


class Scheduler:
    """Runs in the calling thread, with a thread for each active job."""

    def __init__(
        self,
        home: Home,
        recorder: Recorder,
        local: Local,
        backends: Mapping[str, Backend],
        stopping: threading.Event,
        wanted: Collection[str],
    ) -> None:
        """Of the pending phases, only the `wanted` are started."""
        self._home, self._recorder, self._plan = home, recorder, recorder.plan
        self._backends, self._stopping, self._wanted = backends, stopping, wanted
        self._groups = self._plan.groups()
        self._budget = Budget(
            self._plan, recorder.header.run_id, Ledger(home.ledger(recorder.header.lineage))
        )
        self._cache, self._catalog, self._downloads = Cache(home), Catalog(home), Downloads(recorder)
        self._packer = Packer(recorder, local, self._cache, self._catalog, self._output_file)
        self._staging = {name: threading.Lock() for name in backends}
        self._news: queue.SimpleQueue[tuple[str, JobEnd] | None] = queue.SimpleQueue()
        self._active: dict[str, _Active] = {}
        self._busy: set[str] = set()
        self._sweeps = Sweeps(recorder, lambda name: backends[name].SHARED_ROOT)
        #: The ended jobs of sweeps that go on.
        self._parked: list[tuple[_Active, JobEnd]] = []
        #: By a planned job's first phase.
        self._shortages: dict[str, Shortage] = {}
        #: The jobs that got no machine.
        self._refused: set[str] = set()
        self._retrier = Retrier(recorder)
        wall_time = self._plan.bounds.wall_time
        self._deadline = None if wall_time is None else time.time() + wall_time
        #: Every way in which a job, or the wish to start one, has ended badly.
        self.troubles: list[JobEnd] = []

    def run(self) -> None:
        for record in list(self._recorder.jobs.values()):
            if record.step != "settled":
                self._busy.update(self._sweeps.held(record.sweep), self._sweeps.own(record))
                self._spawn(record, None, Dispatch.adopt)
        try:
            while True:
                if not self._stopping.is_set():
                    self._start_what_can()
                if not self._active and (self._stopping.is_set() or not self._waiting()):
                    break
                self._await_news()
        except Exception:
            # Most likely a full disk. Whatever it is, no job is left running unattended.
            self._stopping.set()
            while self._active:
                if news := self._news.get():
                    del self._active[news[0]]
            raise
        finally:
            self._packer.discard()
        for name, state in list(self._recorder.phases.items()):
            if state.status in ("pending", "running"):
                self._recorder.mark(name, "cancelled", because("run_stopped"))

    def _await_news(self) -> None:
        while True:
            try:
                news = self._news.get(timeout=_TICK)
            except queue.Empty:
                news = None
                if not self._cancelled() and not any(one.wake() for one in self._shortages.values()):
                    continue
            self._cancelled()
            if news is not None:
                self._job_ended(*news)
            if self._news.empty():
                return

    def _cancelled(self) -> bool:
        if not self._stopping.is_set() and not go_file(self._recorder.folder).exists():
            self._stopping.set()
        return self._stopping.is_set()

    def _waiting(self) -> bool:
        return any(self._shortage(batch.planned).due for batch in self._batches())

    def _shortage(self, planned: PlannedJob) -> Shortage:
        if planned.phases[0] not in self._shortages:
            self._shortages[planned.phases[0]] = Shortage(poll_interval(self._backends[planned.backend]))
        return self._shortages[planned.phases[0]]

    # Starting jobs

    def _start_what_can(self) -> None:
        while self._start_one():
            pass

    def _start_one(self) -> bool:
        """Whether anything changed, so that another look is worth it."""
        self._skip_blocked()
        waiting = self._batches()
        if len(self._active) >= self._plan.bounds.parallel:
            return False
        in_use = {record.backend for record in self._out()}
        for batch in waiting:
            shortage = self._shortage(batch.planned)
            if shortage.due == math.inf and batch.planned.backend not in in_use:
                self._give_up(batch.phases, JobEnd("unavailable", shortage.why))
                return True
            if shortage.due is None and self._ready(batch):
                try:
                    self._launch(batch, [other for other in waiting if other is not batch])
                except BoundError as error:
                    if self._active:
                        continue  # A job that ends gives back what it did not use.
                    self._give_up(batch.phases, JobEnd("bound", from_error(error)))
                return True
        return False

    def _open(self, name: str) -> bool:
        return self._recorder.phases[name].status == "pending" and name not in self._busy

    def _batches(self) -> list[Batch]:
        batches = (
            Batch(job, tuple(self._plan.phases[n] for n in job.phases if n in self._wanted and self._open(n)))
            for job in self._plan.jobs
            if (
                not self._busy.issuperset(job.phases)
                if self._sweeps.has(job)
                else self._busy.isdisjoint(job.phases)
            )
        )
        return [batch for batch in batches if batch.phases]

    def _over(self, name: str) -> bool:
        """A failure is final only once its job has ended, since a retry may follow it."""
        state = self._recorder.phases[name]
        return state.ended_well or (name not in self._busy and state.status not in ("pending", "running"))

    def _broken(self, name: str) -> bool:
        state = self._recorder.phases[name]
        allowed = self._plan.phases[name].allow_failure and state.status in ("failed", "timeout")
        return self._over(name) and not state.ended_well and not allowed

    def _ready(self, batch: Batch) -> bool:
        own = {phase.name for phase in batch.phases}
        needed = {need for phase in batch.phases for need in phase.needs}
        return all(name in own or self._over(name) for need in needed for name in self._cells(need))

    def _cells(self, need: str) -> list[str]:
        return self._groups.get(need) or [need]

    def _skip_blocked(self) -> None:
        culprit = cache(lambda need: next(filter(self._broken, self._cells(need)), None))
        for name, phase in self._plan.phases.items():
            if (
                phase.needs
                and self._open(name)
                and (need := next(filter(None, map(culprit, phase.needs)), None))
            ):
                self._recorder.mark(name, "skipped", because("blocked", need=need))

    def _launch(self, batch: Batch, later: list[Batch]) -> None:
        if self._deadline is not None and time.time() >= self._deadline:
            raise BoundError(f"bounds.wall_time left no time for {batch.phases[0].name}")
        recorder, planned = self._recorder, batch.planned
        offer = planned.offers[self._shortage(planned).ask()]
        name = f"{job_prefix(self._home, recorder.header.run_id)}-{len(recorder.jobs) + 1}"
        names = tuple(phase.name for phase in batch.phases)
        sweep = self._sweeps.to_join(name, planned, offer, self._out())
        if sweep:
            batch = replace(batch, spare=max(phase.until_killed for phase in batch.phases))

        def record(allowance: Allowance) -> None:
            recorder.job(JobRecord(name, planned.backend, names, offer, allowance.seconds, sweep=sweep))

        earlier = (job for job in recorder.jobs.values() if job.started and job.name not in self._refused)
        again = any(not set(names).isdisjoint(job.phases) for job in earlier)
        share = min(self._plan.bounds.parallel - len(self._active), 1 + sum(map(self._ready, later)))
        owed = [*later, *self._stranded()]
        allowance = self._budget.reserve(name, batch, offer, owed, again=again, share=share, record=record)
        retries_left = {phase.name: self._retrier.left(phase) for phase in batch.phases}
        self._sweeps.note(recorder.jobs[name])
        self._busy.update(names)
        shared = set(self._sweeps.shared(recorder.jobs[name]))
        pack = partial(self._packer.pack, recorder.jobs[name], batch, allowance, retries_left, shared)
        staging = self._staging[planned.backend]
        self._spawn(recorder.jobs[name], planned, lambda job: job.launch(pack, staging, self._deadline))

    def _out(self) -> list[JobRecord]:
        return [active.dispatch.record for active in self._active.values()]

    def _stranded(self) -> list[Batch]:
        """The cells that ended jobs have left to their sweeps. No reservation covers them."""
        left = ((one.planned, self._sweeps.untaken(one.dispatch.record)) for one, _ in self._parked)
        return [
            Batch(job, tuple(self._plan.phases[n] for n in names)) for job, names in left if job and names
        ]

    def _spawn(
        self, record: JobRecord, planned: PlannedJob | None, drive: Callable[[Dispatch], JobEnd]
    ) -> None:
        backend = self._backends[record.backend]
        collector = Collector(backend, record, self._recorder, self._downloads, self._collected)
        dispatch = Dispatch(
            record,
            backend,
            self._recorder,
            self._budget,
            collector,
            self._stopping,
            lambda: self._news.put(None),
        )
        self._active[record.name] = _Active(dispatch, planned)

        def work() -> None:
            try:
                end = drive(dispatch)
            except Exception as error:
                end = JobEnd("error", unconfirmed=because("teardown", job=record.name, cause=repr(error)))
            self._news.put((record.name, end))

        threading.Thread(target=work, name=record.name, daemon=True).start()

    def _collected(self, receipt: Receipt) -> None:
        run_id = self._recorder.header.run_id
        self._cache.keep(run_id, receipt, self._recorder.folder / receipt.folder / "out")
        self._catalog.learn(run_id, receipt)

    def _output_file(self, receipt: Receipt, file: FileEntry) -> Path:
        backend = self._backends[self._recorder.jobs[receipt.job].backend]
        return output_file(self._recorder.folder, receipt, file, backend)

    # Jobs that have ended

    def _job_ended(self, name: str, end: JobEnd) -> None:
        active = self._active.pop(name)
        record, manifest = active.dispatch.record, active.dispatch.collector.manifest
        if end.end == "no_capacity":
            self._refused.add(name)
        else:
            self._freed(record.backend, active.planned)
        if end.unconfirmed:
            # Nothing more is started beside a job that may still be running.
            self._wanted = ()
            self.troubles.append(end)
        own = self._sweeps.own(record)
        for phase in set(manifest.deferred if manifest else ()).intersection(own):
            if phase in self._wanted and not self._stopping.is_set():
                cause = self._recorder.phases[phase].receipts[-1].reason
                self._recorder.mark(phase, "pending", because("retrying", cause=cause))
        self._conclude(active, end, own)
        if record.sweep:
            self._leave_sweep(active, end)

    def _leave_sweep(self, active: _Active, end: JobEnd) -> None:
        sweep = active.dispatch.record.sweep
        self._parked.append((active, end))
        if others := [one.dispatch for one in self._active.values() if one.dispatch.record.sweep == sweep]:
            working = any(other.collector.heard for other in others)
            if end.why and working and self._sweeps.untaken(active.dispatch.record):
                self._recorder.observer.notice(
                    f"{end.why.cause}\nThe sweep's other jobs go on with its cells."
                )
            return
        for one in [one for one in self._parked if one[0].dispatch.record.sweep == sweep]:
            self._parked.remove(one)
            self._conclude(*one, self._sweeps.untaken(one[0].dispatch.record))
        # Those of jobs that an earlier client settled.
        for name in self._busy.intersection(self._sweeps.held(sweep)):
            self._busy.remove(name)
            if self._recorder.phases[name].status == "running":
                self._recorder.mark(name, "pending")

    def _conclude(self, active: _Active, end: JobEnd, names: Sequence[str]) -> None:
        """Decides what follows for these phases of an ended job."""
        record, planned, heard_of = active.dispatch.record, active.planned, active.dispatch.collector.receipts
        self._busy.difference_update(names)
        if not (phases := [self._plan.phases[name] for name in names]):
            return
        if end.unconfirmed:
            self._give_up(phases, end)
        elif self._stopping.is_set() and end.end in ("stopped", "lost", "no_capacity"):
            pass
        elif end.end == "stopped" or (end.bound == TIME_LIMIT and self._got_on(record, names)):
            # Cut short through no fault of its own: a new job has the whole time for it.
            for name in names:
                if (state := self._recorder.phases[name]).status == "cancelled":
                    self._recorder.mark(name, "pending", state.why)
        elif planned is None and end.end != "bound":
            self._retrier.take_over([phase for phase in phases if phase.name in self._wanted], record)
        elif planned and end.end == "no_capacity":
            self._declined(planned, phases, end)
        elif planned and end.end in ("lost", "finished"):
            if not heard_of and (end.end == "lost" or not record.sweep):
                self._retrier.blame(phases[0], record, end)
            self._retrier.retry(phases, end)
        else:
            self._give_up(phases, end)

    def _got_on(self, record: JobRecord, names: Sequence[str]) -> bool:
        """Whether some of these are left, and some phase ended in the job: further jobs will get through."""
        if all(self._recorder.phases[name].status not in ("pending", "cancelled") for name in names):
            return False
        latest = (self._recorder.phases[name].receipts[-1:] for name in self._sweeps.own(record))
        return any(one.job == record.name and one.status != "cancelled" for last in latest for one in last)

    def _freed(self, backend: str, by: PlannedJob | None) -> None:
        if by is not None:
            self._shortages.pop(by.phases[0], None)
        for planned in self._plan.jobs:
            if planned.backend == backend and planned.phases[0] in self._shortages:
                self._shortage(planned).free()

    def _declined(self, planned: PlannedJob, phases: Collection[Phase], end: JobEnd) -> None:
        shortage, cause = self._shortage(planned), end.why and end.why.cause
        notice = self._recorder.observer.notice
        shortage.refuse(end.why, end.patience)
        if shortage.refused < len(planned.offers):
            notice(f"{cause}; trying {planned.offers[shortage.refused].machine}")
        elif not shortage.end_round(self._deadline):
            self._give_up(phases, JobEnd("unavailable", end.why))
        elif shortage.rounds == 1 and (shortage.due != math.inf or self._active):
            notice(f"{cause}\n{planned.phases[0]} waits for a machine, which costs nothing")

    def _give_up(self, phases: Collection[Phase], end: JobEnd) -> None:
        if end not in self.troubles:
            self.troubles.append(end)
        why = end.why or end.unconfirmed
        for phase in phases:
            if self._recorder.phases[phase.name].status in ("pending", "running"):
                self._recorder.mark(phase.name, "cancelled", why and why.adding(remedy=None, worker=None))
