"""A stand-in for nvidia-smi that answers the worker's queries from a JSON file."""

import json
import os
import sys
from pathlib import Path

_PROGRAM = """#!{python} -IS
import json, sys

with open({state!r}) as file:
    state = json.load(file)
for argument in sys.argv[1:]:
    kind, _, fields = argument.partition("=")
    if kind in state:
        with open({state!r} + ".asked", "a") as file:
            print(kind, file=file)
        for row in state[kind]:
            print(", ".join(str(row[field]) for field in fields.split(",")))
        sys.exit(0)
sys.exit("this stand-in answers only --query-gpu and --query-compute-apps")
"""


class FakeNvidia:
    """Put `folder` first on PATH, or use `env`, and the machine seems to have these cards."""

    def __init__(self, folder, models=("NVIDIA H100 80GB HBM3",)):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._state = self.folder / "nvidia.json"
        self.uuids = [f"GPU-0000000{index}-1111-2222-3333-444444444444" for index in range(len(models))]
        self._cards = [
            {
                "index": index,
                "uuid": self.uuids[index],
                "name": model,
                "driver_version": "580.00",
                "memory.total": 81559,
                "memory.used": 1024,
                "clocks.sm": 1980,
                "clocks.mem": 2619,
                "power.limit": "700.00",
            }
            for index, model in enumerate(models)
        ]
        self.set_processes({})
        program = self.folder / "nvidia-smi"
        program.write_text(_PROGRAM.format(python=sys.executable, state=str(self._state)))
        program.chmod(0o755)

    @property
    def env(self):
        return {
            "PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}",
            "GPURUN_LOCKS": str(self.folder / "locks"),
        }

    def queries(self, kind):
        return Path(f"{self._state}.asked").read_text().count(kind)

    def set_processes(self, names_by_pid, card=0):
        apps = [
            {"gpu_uuid": self.uuids[card], "pid": pid, "process_name": name}
            for pid, name in names_by_pid.items()
        ]
        partial = self._state.with_suffix(".new")
        partial.write_text(json.dumps({"--query-gpu": self._cards, "--query-compute-apps": apps}))
        partial.replace(self._state)
