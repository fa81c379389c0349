"""Finding this machine's GPUs through nvidia-smi, choosing among them, and watching them."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import replace

from gpurun.core.errors import UnavailableError
from gpurun.core.gpus import NONE, satisfies, short_name
from gpurun.core.offer import Offer
from gpurun.core.phase import Hardware
from gpurun.core.receipt import Gpu, Usage
from gpurun.worker import processes

_MIB = 1 << 20


def _query(kind: str, fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{kind}={fields}", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    commas = fields.count(",")
    rows = [[cell.strip() for cell in line.split(",", commas)] for line in result.stdout.splitlines()]
    return [row for row in rows if len(row) == commas + 1]


def _number(text: str) -> float | None:
    """None for `[N/A]` and its like."""
    try:
        return float(text)
    except ValueError:
        return None


def visible_gpus() -> list[Gpu]:
    """The cards that the caller's CUDA_VISIBLE_DEVICES leaves, read as CUDA reads it."""
    cards = {
        index: Gpu(short_name(model), model, uuid, driver, int((_number(memory) or 0) * _MIB) or None)
        for index, uuid, driver, memory, model in _query("gpu", "index,uuid,driver_version,memory.total,name")
    }
    if "CUDA_VISIBLE_DEVICES" not in os.environ or not cards:
        return list(cards.values())
    visible: list[Gpu] = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.startswith("MIG-"):
            matches = [replace(next(iter(cards.values())), uuid=entry, memory=None)]
        else:
            matches = [c for i, c in cards.items() if entry == i or (entry and c.uuid.startswith(entry))]
        if len(matches) != 1 or matches[0] in visible:
            break
        visible += matches
    return visible


def choose_pool(hardware: Hardware, offer: Offer) -> list[Gpu]:
    """The cards, all of one kind, from which each phase takes its share. Empty: it runs without."""
    wanted = (offer.gpu,) if offer.gpu else hardware.gpu
    if not wanted or wanted[0] == NONE or (offer.dedicated and not offer.gpus):
        return []
    visible = visible_gpus()
    cards = [card for card in visible if card.uuid.startswith(hardware.gpu_uuid or "")]
    count = max(hardware.gpus, 1)
    for entry in wanted:
        if entry == NONE:
            return []
        for name in dict.fromkeys(card.name for card in cards if satisfies(card.name, entry)):
            pool = [card for card in cards if card.name == name]
            if len(pool) >= count:
                return pool
    asked = " or ".join(wanted) + (f" with UUID {hardware.gpu_uuid}" if hardware.gpu_uuid else "")
    found = ", ".join(f"{card.name} ({card.uuid})" for card in visible) or "no GPU that nvidia-smi shows"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        found += f" with CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}"
    raise UnavailableError(
        f"the spec asks for {count} GPU{'s' * (count > 1)} ({asked}), and this machine has {found}",
        remedy="The provider sent another machine than the one asked for; nothing was measured on it."
        if offer.gpu
        else "Use --backend for a machine that has one, or end the `gpu` list with `any` or `none`.",
    )


def users() -> dict[str, dict[int, str]]:
    """By GPU UUID, the processes that compute on it."""
    found: dict[str, dict[int, str]] = {}
    for uuid, pid, name in _query("compute-apps", "gpu_uuid,pid,process_name"):
        if pid.isdigit():
            found.setdefault(uuid, {})[int(pid)] = f"{name} (pid {pid})"
    return found


class Monitor:
    """Samples memory, clocks and other people's processes while an attempt runs."""

    def __init__(self, gpus: Sequence[Gpu], *, exclusive: bool, interval: float) -> None:
        self._uuids = {gpu.uuid for gpu in gpus}
        self._exclusive, self._interval = exclusive, interval
        self._done = threading.Event()
        self._thread: threading.Thread | None = None
        self._usage = Usage()
        self._ours: set[int] = set()
        self._suspects: dict[int, str] = {}
        if gpus:
            self._sample_cards()

    def start(self) -> None:
        if self._uuids:
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()

    def finish(self) -> Usage:
        self._done.set()
        if self._thread is not None:
            self._thread.join()
        return replace(self._usage, strangers=tuple(self._suspects.values()))

    def _watch(self) -> None:
        pause = 0.2
        while not self._done.wait(pause):
            self._sample_cards()
            if self._exclusive:
                self._sample_users()
            pause = min(pause * 1.5, self._interval)

    def _sample_cards(self) -> None:
        for uuid, *cells in _query("gpu", "uuid,memory.used,clocks.sm,clocks.mem,power.limit"):
            if uuid in self._uuids:
                used, sm_clock, memory_clock, watts = map(_number, cells)
                seen = self._usage
                clocks = [*seen.sm_clock_mhz, *([int(sm_clock)] if sm_clock else [])]
                self._usage = Usage(
                    peak_device_bytes=None
                    if used is None
                    else max(seen.peak_device_bytes or 0, int(used * _MIB)),
                    sm_clock_mhz=(min(clocks), max(clocks)) if clocks else (),
                    memory_clock_mhz=int(memory_clock) if memory_clock else None,
                    power_limit_watts=watts,
                )

    def _sample_users(self) -> None:
        before = processes.below(os.getpid())
        using = {
            pid for pid in before if processes.has_open(pid, lambda path: path.startswith("/dev/nvidia"))
        }
        listed = {
            pid: text for uuid, found in users().items() if uuid in self._uuids for pid, text in found.items()
        }
        self._ours |= before | processes.below(os.getpid())
        unknown = {pid: text for pid, text in listed.items() if pid not in self._ours}
        # In a container the driver reports the host's pids, so ours appear under numbers that we
        # cannot know. Only more of those than we have processes on the card prove a stranger.
        if len(unknown) > len(using - listed.keys()) or any(
            os.path.exists(f"/proc/{pid}") for pid in unknown
        ):
            self._suspects.update(unknown)
