"""Importing torch and its like in a process that stays, and is often forked."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Imports make many objects and no garbage. Frozen, they cost later collections nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
