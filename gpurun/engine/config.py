"""The user's config file: account settings and prices that do not belong in a shared spec."""

from __future__ import annotations

import os
from pathlib import Path


def config_path() -> Path:
    """`$GPURUN_CONFIG`, or `gpurun/config.yaml` in the platform's folder for configuration."""
    if chosen := os.environ.get("GPURUN_CONFIG"):
        return Path(chosen).expanduser()
    from platformdirs import user_config_path

    return user_config_path("gpurun") / "config.yaml"
