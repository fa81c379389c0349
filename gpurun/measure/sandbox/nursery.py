"""The process that imports torch once, knows no secret, and forks a keeper for each cell.

A keeper stays outside the filter. It starts the cell, drains what that prints, and ends it with all its
descendants as soon as the trusted process lets go or dies.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from gpurun.core.files import remove_tree
from gpurun.core.frozen import frozen
from gpurun.core.records import decode, encode, from_json
from gpurun.measure.importing import lasting_imports
from gpurun.measure.sandbox.channel import Channel, close_all
from gpurun.measure.sandbox.syscalls import call
from gpurun.measure.sandbox.walls import Walls, confine, enclose

MOST_PRINTED = 16 << 20
_TAIL = 4000


@frozen
class Release:
    """How a cell ended."""

    #: Its exit status, or minus a signal.
    code: int
    #: The end of what it printed.
    printed: str
    flooded: bool = False


def serve(descriptor: int, root: str) -> None:
    orders = Channel(socket.socket(fileno=descriptor))
    warnings.filterwarnings("ignore", "Failed to initialize NumPy|.*use of fork")
    try:
        with lasting_imports():
            inmate = import_module("gpurun.measure.sandbox.inmate")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            order, files = orders.receive()
            _fork(partial(_keep, from_json(Walls, decode(order)), inmate.serve, orders, *files))
            close_all(files)
    except (EOFError, ImportError):
        # The trusted process has the same torch, and says what is wrong with it.
        with suppress(ChildProcessError):
            os.wait()
        remove_tree(Path(root))
        os._exit(0)


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _keep(walls: Walls, serve: Callable[[Channel], None], orders: Channel, line: int, leash: int) -> None:
    orders.socket.close()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    adopt_orphans = 36
    call("prctl", adopt_orphans, 1, 0, 0, 0)
    owner = Channel(socket.socket(fileno=leash))
    log, logging = os.pipe()
    try:
        holder = enclose(walls)
    except OSError as error:
        owner.send(encode({"refused": str(error)}))
        return
    pid = _fork(partial(_live, walls, serve, line, logging))
    close_all([line, logging])
    try:
        owner.send(encode({"pid": pid}))
        code, tail, flooded = _watch(pid, log, leash)
    except EOFError:
        code, tail, flooded = None, b"", False
    for kill in (os.killpg, os.kill) if code is None else (os.killpg,):
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    if holder:
        holder.kill()
    # Without a sandbox a descendant can have left the group, and is not waited for.
    with suppress(ChildProcessError):
        while True:
            ended, status = os.waitpid(-1 if holder else -pid, 0)
            code = os.waitstatus_to_exitcode(status) if ended == pid else code
    with suppress(EOFError):
        owner.send(encode(Release(code or 0, tail.decode(errors="replace"), flooded)))


def _watch(pid: int, log: int, leash: int) -> tuple[int | None, bytes, bool]:
    """Until the cell ends, floods its log, or is let go. Its exit status is None if it is still there."""
    tail, printed, code, watched = b"", 0, None, [log, leash]
    while printed <= MOST_PRINTED:
        ready = select.select(watched, [], [], 0 if code is not None else 0.25)[0]
        if log in ready:
            if not (data := os.read(log, 1 << 16)):
                watched.remove(log)
            tail, printed = (tail + data)[-_TAIL:], printed + len(data)
        elif ready or code is not None:
            break
        elif (ended := os.waitpid(pid, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
    return code, tail, printed > MOST_PRINTED


def _live(walls: Walls, serve: Callable[[Channel], None], line: int, logging: int) -> None:
    os.setsid()
    for standard in (1, 2):
        os.dup2(logging, standard)
    os.closerange(3, line)
    os.closerange(line + 1, 1 << 16)
    os.set_inheritable(line, False)
    channel = Channel(socket.socket(fileno=line))
    try:
        confine(walls)
    except OSError as error:
        refusal: dict[str, Any] = {"cause": "error", "reason": str(error)}
        channel.send(encode(refusal))
        return
    tempfile.tempdir = None
    sys.dont_write_bytecode = True
    serve(channel)
