"""Where the schemas and examples are: inside an installed wheel, or beside the package in a checkout."""

from __future__ import annotations

from pathlib import Path
from typing import Literal


def shipped(folder: Literal["schemas", "specs", "kernels"]) -> Path:
    package = Path(__file__).parent.parent
    installed = package / "_shipped" / folder
    return installed if installed.is_dir() else package.parent / folder
