"""For each revision, a process in its environment that imports torch once and forks a twin on request."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

import gpurun
from gpurun.core.errors import GpurunError
from gpurun.measure.entry import forked
from gpurun.measure.harness.preload import warm_up
from gpurun.measure.torch.loading import LoadError
from gpurun.model.kinds import part
from gpurun.model.kinds.benchmark import Benchmark
from gpurun.model.kinds.oracle import Oracle
from gpurun.model.request import Request
from gpurun.model.revisions import Launch, side_name, unmarked
from gpurun.model.samples import by_device_clock

# The working folder must not come first on the path while torch loads: it may hold a `random.py`.
_BOOT = f"""import sys
sys.path[0] = sys.argv[1]
from {__name__} import serve
serve(int(sys.argv[2]), *sys.argv[3:])"""


def _sides(request: Request) -> Mapping[str, Launch]:
    """By the host's clock, a call takes longer just after its process has woken.

    So there the working tree's variants get a twin as well, whose label is empty.
    """
    measure = request.measure
    by_host = isinstance(measure, Benchmark) and not by_device_clock(measure.mode, gpu=bool(request.gpu_uuid))
    if request.revisions and by_host and any(unmarked(name)[1] is None for name in measure.variants):
        return {**request.revisions, "": Launch(sys.executable, os.getcwd())}
    return request.revisions


@contextmanager
def with_parents(request: Request) -> Iterator[Request]:
    """The request, with the way to each revision's parent for this process and its forks."""
    root, launches = os.path.dirname(os.path.dirname(gpurun.__file__)), {}
    with ExitStack() as stack:
        for label, launch in _sides(request).items():
            ours, theirs = socket.socketpair()
            told = (str(theirs.fileno()), label, request.gpu_uuid or "", *request.measure.preload)
            with theirs:
                process = subprocess.Popen(
                    [launch.python, "-u", "-c", _BOOT, root, *told],
                    cwd=launch.folder,
                    env={
                        name: value
                        for name, value in {**os.environ, **launch.env}.items()
                        if value is not None
                    },
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            launches[label] = replace(launch, parent=stack.enter_context(ours).fileno())
        yield replace(request, revisions=launches)


def serve(descriptor: int, label: str, gpu_uuid: str, *preload: str) -> None:
    try:
        # `preload` is the working tree's. If this revision lacks a module of it, so may its variants.
        with suppress(LoadError):
            warm_up(Request("oracle", Oracle({}, preload=preload), gpu_uuid=gpu_uuid or None))
    except GpurunError as error:
        sys.exit(f"{side_name(label)}: {error}")
    # Only now, since warming up may start the process anew.
    os.set_inheritable(descriptor, False)
    orders = socket.socket(fileno=descriptor)
    work = part("measure.revisions.twin:serve")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def twin(line: int, leash: int, board: int) -> None:
        orders.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for one in (line, leash, board):
            os.set_inheritable(one, False)
        _end_with(leash)
        work(socket.socket(fileno=line), board, label)

    while descriptors := socket.recv_fds(orders, 1, 3)[1]:
        forked(partial(twin, *descriptors))
        for one in descriptors:
            os.close(one)


def _end_with(leash: int) -> None:
    """Have the kernel end this process, even in a hung call, once the pipe's other end is closed."""
    fcntl.fcntl(leash, fcntl.F_SETOWN, os.getpid())
    with suppress(AttributeError):
        fcntl.fcntl(leash, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(leash, fcntl.F_SETFL, os.O_ASYNC)
