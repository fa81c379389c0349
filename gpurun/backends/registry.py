"""Finding backends by their entry points."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from gpurun.backends.base import Backend
from gpurun.core.errors import UnavailableError, UsageError

GROUP = "gpurun.backends"


@cache
def _registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def backend_types() -> list[str]:
    return sorted(_registered())


def backend_class(type_name: str) -> type[Backend]:
    registered = _registered()
    if not registered:
        raise UnavailableError(
            "no backend is registered, so gpurun is not installed in this interpreter",
            remedy="Run `pip install .` in gpurun's checkout.",
        )
    if type_name not in registered:
        raise UsageError(
            f"there is no backend of type {type_name!r}", remedy=f"Installed: {', '.join(backend_types())}."
        )
    try:
        loaded: type[Backend] = registered[type_name].load()
    except Exception as error:
        raise UnavailableError(f"the backend {type_name!r} does not load: {error}") from error
    return loaded
