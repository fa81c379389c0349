"""Who else wants the cores that a call is timed on. Linux alone says."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

#: Intel's OpenMP has the most restless threads: they spin for 0.2 s after their last work.
_LONGEST_SPIN = 0.3


def _of_each_thread(name: str) -> Iterator[tuple[int, bytes]]:
    for path in Path("/proc/self/task").glob(f"*/{name}"):
        with suppress(OSError):
            yield int(path.parent.name), path.read_bytes()


def seconds_waited() -> float:
    """How long this process's threads have been ready to run but without a core."""
    return sum(int(text.split()[1]) for _, text in _of_each_thread("schedstat") if text) / 1e9


def let_threads_rest() -> bool:
    """Wait until this process's other threads are asleep. False if they do not get there.

    A pool's threads spin for a while after their work, on cores that another process is about to be timed on.
    """
    own, until = threading.get_native_id(), time.monotonic() + _LONGEST_SPIN
    while any(
        thread != own and text.rpartition(b") ")[2].startswith(b"R")
        for thread, text in _of_each_thread("stat")
    ):
        if time.monotonic() > until:
            return False
        time.sleep(2e-4)
    return True
