"""Other revisions of a project, in a run that compares them. Each is known by a label: its commit's start.

Their phases and variants are those of their own spec, with `@LABEL` after the name.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field

from gpurun.core.frozen import frozen
from gpurun.core.patterns import deferred

LABEL_LENGTH = 10
_MARKED = deferred(rf"([^@\[]+)@([0-9a-f]{{{LABEL_LENGTH}}})(\[.*)?", re.DOTALL)


def marked(name: str, label: str) -> str:
    """The name that a variant, a phase or a cell of that revision has in the run."""
    group, bracket, cell = name.partition("[")
    return f"{group}@{label}{bracket}{cell}"


def unmarked(name: str) -> tuple[str, str | None]:
    """Its name in its own spec, and its revision. None: the working tree."""
    match = _MARKED.fullmatch(name)
    return (match[1] + (match[3] or ""), match[2]) if match else (name, None)


def side_name(label: str | None) -> str:
    return f"revision {label}" if label else "the working tree"


def sources_folder(label: str | None) -> str:
    """In a run's folder."""
    return f"revisions/{label}" if label else "sources"


@frozen
class Launch:
    """How to start a process in a revision's own environment."""

    python: str
    folder: str
    #: How its variables differ from the measuring process's. None: it lacks that one.
    env: Mapping[str, str | None] = field(default_factory=dict)
    #: Once the process that forks its twins runs: the descriptor that leads there.
    parent: int | None = None
