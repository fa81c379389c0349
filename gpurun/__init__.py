"""gpurun: a declarative runner for GPU experiments.

The public functions load on first use, because the worker imports this package on machines
that have none of the client's dependencies.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpurun.engine.apply import apply
    from gpurun.engine.compare import compare
    from gpurun.engine.compile import compile_spec
    from gpurun.engine.verify import verify

__version__ = "0.1.0"
__all__ = ["apply", "compare", "compile_spec", "verify"]

_MODULES = {"apply": "apply", "compare": "compare", "compile_spec": "compile", "verify": "verify"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gpurun' has no attribute {name!r}")
    return getattr(import_module(f"gpurun.engine.{_MODULES[name]}"), name)
