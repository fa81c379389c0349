"""Where a phase leaves its results. The scripts know gpurun only by these environment variables."""

from __future__ import annotations

import json
import os
from pathlib import Path


def folder(variable: str) -> Path:
    if not os.environ.get(variable):
        raise SystemExit(f"error: set {variable} to a folder, or run this script through its spec")
    path = Path(os.environ[variable])
    path.mkdir(parents=True, exist_ok=True)
    return path


def out(name: str) -> Path:
    return folder("GPURUN_OUT") / name


def write_metrics(**metrics: object) -> None:
    out("metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
