"""Counts each phase's retries across jobs, and gives it another try when its job was lost."""

from __future__ import annotations

import time
from collections.abc import Collection

from gpurun.engine.dispatch import JobEnd
from gpurun.engine.recorder import Recorder
from gpurun.evidence.journal import JobRecord
from gpurun.model.phase import Phase
from gpurun.model.reasons import because
from gpurun.model.receipt import Receipt


class Retrier:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._plan = recorder, recorder.plan
        #: By phase: how many of its receipts are from before its retries began to count.
        self._forgiven = {name: len(state.receipts) for name, state in recorder.phases.items()}

    def left(self, phase: Phase) -> int:
        """Below zero once its last try has failed too."""
        return phase.retries.count - self._failures(phase.name)

    def _failures(self, name: str) -> int:
        """How many of the phase's retries are used up. Moving on to the next candidate uses none."""
        recent = self._recorder.phases[name].receipts[self._forgiven[name] :]
        return sum(r.failure is not None and not (r.startup and r.startup.outcome == "fail") for r in recent)

    def take_over(self, phases: Collection[Phase], record: JobRecord) -> None:
        """What an earlier client's job lost or left undone runs now, at no charge to its retries."""
        for phase in phases:
            state = self._recorder.phases[phase.name]
            last = state.receipts[-1] if state.receipts else None
            failed_itself = (
                last and last.job == record.name and last.failure not in (None, "lost", "preempted")
            )
            if not state.ended_well and not failed_itself:
                self._forgiven[phase.name] = len(state.receipts)
                if state.status != "pending":
                    self._recorder.mark(phase.name, "pending", state.why)

    def blame(self, phase: Phase, record: JobRecord, end: JobEnd) -> None:
        """A machine lost before any attempt costs its first phase one, or it could be tried for ever."""
        number = self._recorder.phases[phase.name].attempt + 1
        began = record.started or time.time()
        receipt = Receipt(phase.name, number, record.name, "failed", began, sources=self._plan.sources.digest)
        self._recorder.receipt(receipt.failing(end.failure, end.why or because("vanished", detail=None)))

    def retry(self, phases: Collection[Phase], end: JobEnd) -> None:
        for phase in phases:
            receipt = self._recorder.phases[phase.name].receipt
            if receipt is None or not phase.retries.covers(receipt.failure):
                continue
            ours = end.end == "lost" or receipt.failure == "lost"
            if ours and self.left(phase) >= 0:
                self._recorder.mark(phase.name, "pending", because("retrying", cause=receipt.reason))
