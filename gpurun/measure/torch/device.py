"""The device that a phase measures on."""

from __future__ import annotations

import ctypes
import platform
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from gpurun.core.errors import UnavailableError
from gpurun.measure.torch.global_state import read_settings
from gpurun.model.samples import Device

#: A server's last cache can hold a gigabyte, too much to sweep before each call; no core gets more than this.
_MOST_FLUSHED = 128 << 20
_CUDA_12 = "set the image's `pip_index` to PyTorch's index for cu126."
_GLIBC = platform.libc_ver()[0] == "glibc"
_sbrk = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None))) if _GLIBC else None


def open_device(gpu_uuid: str | None) -> Device:
    """Describe the CPU, or confirm that torch's device 0 is the locked GPU and describe that."""
    host = Device(
        "cpu", _processor(), str(torch.__version__), torch.get_num_threads(), settings=read_settings()
    )
    if gpu_uuid is None:
        cache = _last_cache()
        return replace(host, cache_bytes=cache, flush_bytes=min(2 * cache, _MOST_FLUSHED))
    if not torch.version.cuda:
        raise UnavailableError(
            f"the phase has a GPU, but torch {torch.__version__} was built without CUDA.",
            remedy="Install a CUDA build of torch through the image's `pip` and `pip_index`.",
        )
    try:
        card = torch.cuda.get_device_properties(0)
    except (RuntimeError, AssertionError) as error:
        raise UnavailableError(
            f"torch cannot use the GPU {gpu_uuid}: {error}", remedy=_for_the_driver()
        ) from None
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    if 10 * card.major + card.minor < min(built, default=0):
        raise UnavailableError(
            f"torch {torch.__version__} has no code for a card as old as {card.name}.",
            remedy=f"Install a build for CUDA 12.6: {_CUDA_12}",
        )
    uuid = f"{gpu_uuid[:4]}{card.uuid}"
    if uuid.lower() != gpu_uuid.lower():
        raise UnavailableError(
            f"the phase holds the lock on {gpu_uuid}, but torch's device 0 is {uuid} ({card.name}).",
            remedy="Leave CUDA_VISIBLE_DEVICES out of the phase's `env`.",
        )
    # The clocks are in kHz, and memory moves data on both edges.
    peak = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
    return replace(
        host,
        kind="cuda",
        name=card.name,
        uuid=gpu_uuid,
        cuda=torch.version.cuda,
        cache_bytes=card.L2_cache_size,
        flush_bytes=3 * card.L2_cache_size,
        peak_bytes_per_second=peak or None,
        clock_mhz=getattr(card, "clock_rate", 0) // 1000 or None,
    )


def _for_the_driver() -> str | None:
    """From 2.11, torch's default build is for CUDA 13, which needs driver 580."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if not 0 < major < int((torch.version.cuda or "0").partition(".")[0]):
        return None
    return (
        f"The driver is for CUDA {major}.{minor}, and torch {torch.__version__} for {torch.version.cuda}. "
        f"Upgrade the driver, or install a build for CUDA 12: {_CUDA_12}"
    )


def free_memory(device: Device) -> int:
    """A card's free bytes, once torch has given back what it does not use. 0 for a CPU."""
    if device.kind == "cpu":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def keep_freed_memory() -> None:
    """Have glibc reuse what is freed, as torch's allocator does on a GPU.

    Left alone, it returns memory to the system or not by the heap's history, and a call that happens to get
    fresh pages takes up to five times as long. Blocks beyond its highest threshold are always fresh.
    """
    if _GLIBC:
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def heap_end() -> int:
    """Where glibc's heap ends, or 0 without glibc. What lies beyond has yet to be paged in."""
    return int(_sbrk(0)) if _sbrk else 0


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def _last_cache() -> int:
    sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=32 << 20)
