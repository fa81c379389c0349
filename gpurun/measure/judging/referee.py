"""The trusted process of a judge, as `court` starts it. Its sandboxes end when it does."""

from __future__ import annotations

import os
import socket
import warnings
from contextlib import suppress
from importlib import import_module

from gpurun.core.errors import GpurunError
from gpurun.core.records import decode, encode, from_json
from gpurun.measure.importing import lasting_imports
from gpurun.measure.judging.court import Agenda, Bulletin, Opening
from gpurun.measure.sandbox.channel import Channel
from gpurun.measure.sandbox.confinement import Nursery


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    court = Channel(socket.socket(fileno=descriptor))
    # The profiler would otherwise announce each of its starts and stops in the log.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")

    def tell(bulletin: Bulletin) -> None:
        court.send(encode(bulletin))

    with suppress(EOFError):
        opening = from_json(Opening, decode(court.receive()[0]))
        try:
            nursery = Nursery(opening.variables)
            # Only now, so that the two processes import torch at once.
            with lasting_imports():
                module = import_module("gpurun.measure.judging.sitting")
            sitting = module.Sitting(opening, nursery, tell)
        except ImportError as error:
            tell(
                Bulletin(
                    error=f"a judge needs torch ({error}).",
                    remedy="Install gpurun[torch], or add torch to the image's `pip`.",
                )
            )
        except GpurunError as error:
            tell(Bulletin(error=error.message, remedy=error.remedy))
        else:
            while True:
                sitting.hear(from_json(Agenda, decode(court.receive()[0])).summonses)
    os._exit(0)
