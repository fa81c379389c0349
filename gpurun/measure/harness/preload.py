"""Importing torch and an oracle's `preload`, in a process that can still be forked afterwards."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from gpurun.core.errors import UnavailableError
from gpurun.measure.importing import lasting_imports
from gpurun.measure.torch.loading import LoadError, explain
from gpurun.model.request import Request

_OLDEST_TORCH = "2.6"
TORCH_REMEDY = 'Add `pip: ["torch>=2.8"]` to the phase\'s image.'
#: The modules that this process was started anew to do without.
_UNFIT_VARIABLE = "GPURUN_NOT_PRELOADED"
_DEFAULTS = {
    # The profiler would otherwise announce each of its starts and stops in the log.
    "KINETO_LOG_LEVEL": "6",
    # JAX would take three quarters of the card.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_CUDA_NOT_STARTED = 3


def warm_up(request: Request) -> tuple[str, ...]:
    """Import what all processes of the phase need, unless that has been done. Returns the `preload`."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    wanted: tuple[str, ...] = request.measure.preload
    with lasting_imports():
        with _readying_triton() if request.gpu_uuid else nullcontext():
            _import_torch()
        for name in wanted:
            if name not in unfit_modules() and name not in sys.modules:
                _preload(name)
        importlib.import_module("gpurun.measure.harness.child")
    return wanted


def unfit_modules() -> list[str]:
    return os.environ.get(_UNFIT_VARIABLE, "").split()


def _import_torch() -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")
            import torch
        if torch.__version__ < _OLDEST_TORCH:
            raise ImportError(f"{torch.__version__} is older than {_OLDEST_TORCH}")
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"torch cannot be used by {sys.executable} ({error}). {TORCH_REMEDY}"
        ) from None


@contextmanager
def _readying_triton() -> Iterator[None]:
    """Before its first launch in each process, Triton would hash all of its own files and import more."""
    hashing = None
    with suppress(ImportError, AttributeError):
        key = importlib.import_module("triton.runtime.cache").triton_key
        (hashing := threading.Thread(target=key)).start()
    try:
        yield
    finally:
        if hashing:
            hashing.join()
    with suppress(ImportError):
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")


def _preload(name: str) -> None:
    try:
        with _gently():
            importlib.import_module(name)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, ModuleNotFoundError)
        hint = "; add it to the image's `pip`, or its file to `sources`" if missing else ""
        raise LoadError(f"preloading {name} raised {explain(error)}{hint}") from error
    if _device_started():
        # No fork of this process could use the device.
        os.environ[_UNFIT_VARIABLE] = " ".join([*unfit_modules(), name])
        sys.stdout.flush()
        os.execv(sys.executable, sys.orig_argv)


@contextmanager
def _gently() -> Iterator[None]:
    """Asking whether there is a GPU must not start CUDA, nor arithmetic a pool of threads that forks lack."""
    import torch

    threads, switch, folder = torch.get_num_threads(), "PYTORCH_NVML_BASED_CUDA_CHECK", os.getcwd()
    stated = switch in os.environ
    os.environ.setdefault(switch, "1")
    torch.set_num_threads(1)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        torch.set_num_threads(threads)
        if not stated:
            del os.environ[switch]


def _device_started() -> bool:
    if (bridge := sys.modules.get("jax._src.xla_bridge")) and bridge.backends_are_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_STARTED)
