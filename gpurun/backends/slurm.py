"""The Slurm backend: one batch job for each job, from this machine or through a login node.

Slurm's job has the job's name, and is found by it. Only `sbatch`, `squeue` and `scancel` are used for
running, so a cluster needs no accounting. `root` has to be a folder that the nodes share.
"""

from __future__ import annotations

import math
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from shlex import join, quote
from typing import Any, ClassVar

from gpurun.backends import hostfiles, shells
from gpurun.backends.base import Settings, Status
from gpurun.backends.hostfiles import Check, HostBackend
from gpurun.backends.local import host_offer
from gpurun.backends.shells import ScriptFailed, Shell, SshShell
from gpurun.core.errors import NoCapacityError, TransientError, UnavailableError, UsageError
from gpurun.core.gpus import ANY, NONE, satisfies, short_name
from gpurun.core.offer import Offer
from gpurun.core.phase import Hardware
from gpurun.core.records import encode
from gpurun.worker.host import PID_FILE
from gpurun.worker.job import (
    BILLED_SINCE_VARIABLE,
    GRACE,
    MANIFEST_FILE,
    SECRETS_VARIABLE,
    WORKER_LOG,
    Job,
    command,
)

_RESOURCE = {"type": "string", "pattern": r"^[\w.:-]+$"}
#: Slurm stores a job's environment, so a job gets these variables and not whatever else the user has.
_ENVIRONMENT = (
    "PATH HOME USER LOGNAME LANG LC_ALL LD_LIBRARY_PATH PYTHONPATH CUDA_HOME MODULEPATH XDG_CACHE_HOME "
    "GPURUN_CACHE GPURUN_LOCKS SLURM_CONF SLURM_CONF_SERVER SLURM_CLUSTERS "
    "SBATCH_ACCOUNT SBATCH_PARTITION SBATCH_QOS SBATCH_RESERVATION"
)
#: What `sbatch` may not say, because gpurun finds, bounds and collects the job by its own choice of it.
_RESERVED = re.compile(
    r"--(array|chdir|deadline|error|export|export-file|job-name|output|requeue|wait|wrap)(=|$)|-[aDeJoW]"
)
#: Why a job waits for ever.
_HOPELESS = re.compile(r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid\w+|\w+Max\w+PerJob\w*")
_BUSY = re.compile(
    r"Unable to contact|timed out|temporarily|try again|Connection refused|Zero Bytes|MaxSubmit", re.I
)
_ENDINGS: Mapping[str, Status] = {
    "COMPLETED": Status("ended", "exited"),
    "FAILED": Status("ended", "lost", "Slurm reports that the worker died"),
    "CANCELLED": Status("ended", "stopped", "the job was cancelled in Slurm"),
    "TIMEOUT": Status("ended", "deadline", "Slurm ended the job at its time limit"),
    "DEADLINE": Status("ended", "deadline", "the deadline came while the job was in the queue"),
    "PREEMPTED": Status("ended", "preempted", "Slurm preempted the job"),
    "OUT_OF_MEMORY": Status("ended", "host_oom", "Slurm ended the job for its use of memory"),
    "NODE_FAIL": Status("ended", "lost", "the job's node failed"),
    "BOOT_FAIL": Status("ended", "lost", "the job's node did not boot"),
}
#: Seconds that a shared file system may take to show what a node wrote.
_FILE_LAG = 60.0


@dataclass(frozen=True)
class _Row:
    """A job as `squeue` shows it."""

    id: str
    state: str
    started: float | None
    ended: float | None
    reason: str
    seen: float


class SlurmBackend(HostBackend):
    OPTIONS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "partition": {"type": "string", "description": "The partition, or several with commas between."},
        "account": {"type": "string", "description": "The account to charge."},
        "qos": {"type": "string", "description": "The quality of service."},
        "gres": {
            "anyOf": [_RESOURCE, {"type": "object", "additionalProperties": _RESOURCE}],
            "description": "The GPUs' resource, such as `gpu:h100`, or one for each card. Default: `gpu`.",
        },
        "sbatch": {
            "type": "array",
            "items": {"type": "string"},
            "description": "Further arguments for sbatch.",
        },
        "setup": {
            "type": "string",
            "description": "Bash to run on the node first, such as `module load cuda`.",
        },
        **shells.SSH_OPTIONS,
        "host": {**shells.SSH_OPTIONS["host"], "description": "A login node. Default: this machine."},
        **hostfiles.OPTIONS,
    }
    ACCOUNT_OPTIONS = frozenset({"partition", "account", "qos", *shells.SSH_OPTIONS, *hostfiles.OPTIONS})
    POLL_INTERVAL = 3.0

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not {"host", "python", "setup"} & settings.options.keys():
            # Clusters often have an old `python3`, and a home folder that the nodes share.
            self.python = sys.executable
        self._asking = threading.Lock()
        self._rows: dict[str, _Row] = {}
        #: The jobs for which `_rows` is news.
        self._unread: set[str] = set()
        self._first_seen_ended: dict[str, float] = {}

    def open_shell(self) -> Shell:
        options, stopping = self.settings.options, self.settings.stopping
        if options.get("host"):
            return SshShell(stopping, options)
        if stray := sorted(options.keys() & shells.SSH_OPTIONS.keys()):
            raise UsageError(f"the backend {self.settings.name!r} has `{stray[0]}` but no `host`")
        return Shell(stopping)

    def offers(self, hardware: Hardware) -> Sequence[Offer]:
        for argument in self.settings.options.get("sbatch", ()):
            if _RESERVED.match(argument):
                raise UsageError(f"`sbatch` cannot hold {argument}: gpurun decides that itself")
        shared = host_offer("a Slurm node", hardware)
        node = replace(
            shared, startup=10.0, teardown=10.0, build=300.0, dedicated=True, provider_deadline=True
        )
        if not shared.gpus:
            return [node]
        gres, found = self.settings.options.get("gres", "gpu"), []
        for wanted in hardware.gpu:
            if wanted == NONE:
                found.append(replace(node, gpus=0))
                break
            if isinstance(gres, str) or wanted == ANY:
                found.append(node)
            else:
                found += [
                    replace(node, gpu=card) for card in map(short_name, gres) if satisfies(card, wanted)
                ]
        if not found:
            raise UsageError(
                f"the backend's `gres` has no resource for {' or '.join(hardware.gpu)}",
                remedy=f"It has {', '.join(gres)}. Add the card there, or end the `gpu` list with `any`.",
            )
        return [
            replace(offer, machine=f"a Slurm node with {self._gres(offer)}") if offer.gpus else offer
            for offer in dict.fromkeys(found)
        ]

    def _gres(self, offer: Offer) -> str:
        given = self.settings.options.get("gres", "gpu")
        if not isinstance(given, str):
            given = {short_name(card): name for card, name in given.items()}.get(offer.gpu or ANY, "gpu")
        name, _, count = given.rpartition(":")
        # Cards have types such as `2080`, so only a small number is a count.
        if not (count.isdigit() and len(count) <= 2):
            return f"{given}:{offer.gpus}"
        if int(count) != offer.gpus:
            raise UsageError(
                f"`gres` asks for {count} GPUs and the hardware for {offer.gpus}",
                remedy=f"Write `gres: {name}`, and give the count as the hardware's `gpus`.",
            )
        return str(given)

    def checks(self) -> Sequence[Check]:
        login = [("login", self.check_login)] if self.settings.options.get("host") else []
        return [*login, ("Slurm", self._check_slurm), ("root", self.check_root)]

    def _check_slurm(self) -> str:
        try:
            version, *listed = self.shell.run("sbatch --version; sinfo --all -h -o '%R %l'").splitlines()
        except ScriptFailed as error:
            if error.code == 127:
                raise UnavailableError(
                    f"there is no Slurm on {self.shell.place}: `sbatch` is not on PATH",
                    remedy="Set the backend's `host` to a login node of your cluster.",
                ) from None
            raise UnavailableError(error.message, remedy="`sinfo` has to work there.") from None
        limits = dict(line.split()[:2] for line in listed if line.strip())
        for wanted in filter(None, str(self.settings.options.get("partition", "")).split(",")):
            if wanted not in limits:
                raise UnavailableError(
                    f"Slurm has no partition {wanted!r}", remedy=f"It has {', '.join(limits)}."
                )
        return f"{version}; " + ", ".join(f"{name} (time limit {limit})" for name, limit in limits.items())

    def start(self, name: str, job: Job, secrets: Mapping[str, str], deadline: float | None) -> None:
        # A job may queue for days with no client, so its secrets have to wait somewhere. They wait as two
        # random halves: one in Slurm's copy of the script, one in a file that the job deletes as it starts.
        plain = encode(dict(secrets))
        pad = os.urandom(len(plain))
        half = bytes(a ^ b for a, b in zip(plain, pad, strict=True))
        file = f"half-{os.urandom(4).hex()}"
        submit = join(["sbatch", *self._arguments(job, deadline)])
        script = f"""
            [ ! -e slurm-id ] && [ ! -d launched ] || exit 0
            # An earlier call may have got as far as sbatch.
            id=; [ ! -e submitting ] || id=$(squeue -h -a -u "$(id -un)" -t all -n {quote(name)} -o %i)
            if [ -z "$id" ]; then
                : >submitting
                (umask 077; echo {half.hex()} >{file})
                kept=(); for key in {_ENVIRONMENT}; do [ -z "${{!key}}" ] || kept+=("$key=${{!key}}"); done
                id=$(printf %s {quote(self._batch_script(job, pad, file))} | env -i "${{kept[@]}}" {submit})
            fi
            echo "$id" >slurm-id"""
        try:
            self.put_job(job, script)
        except ScriptFailed as error:
            raise _refusal(error) from None

    def _arguments(self, job: Job, deadline: float | None) -> list[str]:
        options, hardware = self.settings.options, job.hardware
        argv = [f"--{key}={options[key]}" for key in ("partition", "account", "qos") if options.get(key)]
        # Of two like arguments sbatch takes the later, so the plan's override the user's.
        argv += [*options.get("sbatch", ()), "--parsable", "--no-requeue", "--nodes=1", "--ntasks=1"]
        argv += [f"--job-name={job.name}", f"--chdir={self.root}/jobs/{job.name}", "--export=ALL"]
        argv += [f"--output={WORKER_LOG}", "--open-mode=append"]
        if job.offer.gpus:
            argv.append(f"--gres={self._gres(job.offer)}")
        if hardware.cpu:
            argv.append(f"--cpus-per-task={math.ceil(hardware.cpu)}")
        if hardware.memory:
            argv.append(f"--mem={math.ceil(hardware.memory / 2**20)}M")
        left = math.inf if deadline is None else max(deadline - time.time(), 1)
        minutes = 0
        if job.allowance is not None:
            minutes = max(math.ceil(min(job.allowance, left) / 60), 1)
            argv.append(f"--time={minutes}")
        if deadline is not None and minutes:
            # Slurm drops a waiting job once its whole time limit no longer fits before this.
            argv.append(f"--deadline=now+{math.ceil(left) + 60 * minutes}")
        return argv

    def _batch_script(self, job: Job, pad: bytes, file: str) -> str:
        setup = self.settings.options.get("setup")
        mend = (
            "import sys; a, b = map(bytes.fromhex, sys.stdin.read().split()); "
            "sys.stdout.buffer.write(bytes(x ^ y for x, y in zip(a, b)))"
        )
        lines = [
            # `module` is a function of login shells.
            "#!/bin/bash -l" if setup else "#!/bin/bash",
            "set -e",
            f"cd {self.folder(job.name)}",
            "mkdir launched 2>/dev/null || exit 0",
            f"half=$(cat {file}); rm -f half-*",
            f"export {SECRETS_VARIABLE}=- {BILLED_SINCE_VARIABLE}=$(date +%s.%N)",
            setup or "",
            "set +x",
            # Where Slurm does not fence devices off, a job would see GPUs that are not its own.
            "" if job.offer.gpus else "export CUDA_VISIBLE_DEVICES=",
            f"exec {join(command(self.root, job, self.python))} \\",
            f'  < <(echo "$half" {pad.hex()} | {join([self.python, "-I", "-S", "-c", mend])})',
        ]
        return "\n".join(lines) + "\n"

    def poll(self, name: str) -> Status:
        row = self._row(name)
        if row and row.state == "PENDING":
            if _HOPELESS.fullmatch(row.reason):
                detail = f"Slurm would never start job {row.id}: {row.reason}. Ask for less time or hardware"
                detail += ", or for another partition."
                return Status("ended", "start_failed", detail, row.seen, row.seen)
            # It may start and end before the next poll, and must not be charged for the wait then.
            return Status("queued", detail=f"Slurm job {row.id} waits for: {row.reason}", started=row.seen)
        if row and row.state not in _ENDINGS:
            return Status("running", started=row.started)
        listing = self.shell.run(
            f"cd {self.folder(name)} 2>/dev/null && stat -c '%Y %n' -- * 2>/dev/null || :"
        )
        files = {line.split(" ", 1)[1]: float(line.split()[0]) for line in listing.splitlines()}
        if not ("slurm-id" in files or "launched" in files or (row and files)):
            return Status("absent")
        status = self._ending(name, row, files)
        if row:
            return replace(status, started=row.started, ended=row.ended)
        # Without accounting, Slurm forgets a job minutes after its end. The files' times are what is left.
        if PID_FILE not in files:
            return replace(status, started=max(files.values()), ended=max(files.values()))
        return replace(status, started=files.get("launched"), ended=files.get(MANIFEST_FILE))

    def _ending(self, name: str, row: _Row | None, files: Collection[str]) -> Status:
        state = row.state if row else None
        if "stopped" in files:
            return Status("ended", "stopped")
        if state is None or state == "FAILED":
            if MANIFEST_FILE in files:
                return Status("ended", "exited")
            if PID_FILE not in files:
                return Status("ended", "start_failed", self._why_not_started(name))
        elif state == "COMPLETED" and MANIFEST_FILE not in files:
            since = self._first_seen_ended.setdefault(name, time.monotonic())
            if time.monotonic() - since < _FILE_LAG:
                return Status("running", detail="waiting for the shared file system")
        return _ENDINGS[state] if state else Status("ended", "lost", "Slurm no longer knows the job")

    def _why_not_started(self, name: str) -> str:
        said = self.shell.run(f"tail -n 10 {self.folder(name)}/{WORKER_LOG} 2>/dev/null || :").strip()
        if said:
            return f"{said}\nThe nodes need Python 3.10 or later: check the backend's `python` and `setup`."
        return f"the job left no log: it was cancelled in the queue, or the nodes do not share {self.root}"

    def _row(self, name: str) -> _Row | None:
        """One `squeue` answers a poll of each job, so a sweep burdens the controller like a single job."""
        with self._asking:
            if name not in self._unread:
                self._rows = self._squeue()
                self._unread = set(self._rows)
            self._unread.discard(name)
            return self._rows.get(name)

    def _squeue(self) -> dict[str, _Row]:
        script = """SLURM_TIME_FORMAT=%s squeue -h -a -u "$(id -un)" -t all -o '%j|%i|%T|%S|%e|%r'"""
        rows: dict[str, _Row] = {}
        asked = time.time()
        for line in self._slurm(script).splitlines():
            if line.startswith(f"gr-{self.settings.owner}-"):
                name, job_id, state, started, ended, reason = line.split("|", 5)
                # A name is there twice only if two submissions crossed. The idle one ends at once.
                if name not in rows or rows[name].state in _ENDINGS:
                    times = (float(text) if text.isdigit() else None for text in (started, ended))
                    rows[name] = _Row(job_id, state, next(times), next(times), reason, asked)
        return rows

    def stop(self, name: str) -> None:
        mine = f'-u "$(id -un)" -n {quote(name)}'
        # A plain scancel would signal the phase as well, which would then count as failed.
        script = f"""
            left() {{ squeue -h -a {mine} -o %T; }}
            gone_within() {{
                local end=$((SECONDS + $1)) pause=0.2
                while state=$(left) || exit; [ -n "$state" ]; do
                    [ $SECONDS -lt $end ] || return 1
                    sleep $pause; [ $((end - SECONDS)) -gt $(($1 - 3)) ] || pause=1
                done
            }}
            state=$(left)
            if cd {self.folder(name)} 2>/dev/null; then
                rm -f half-*
                [ -z "$state" ] || {{ mkdir -p launched; [ -e {MANIFEST_FILE} ] || touch stopped; }} || :
            fi
            [ -n "$state" ] || exit 0
            scancel -Q {mine} -t PENDING
            scancel -Q {mine} -t RUNNING --batch --signal=TERM
            gone_within {int(GRACE) + 45} || {{ scancel -Q {mine}; gone_within 50; }} ||
                {{ echo "Slurm still shows {name} as $state" >&2; exit 1; }}"""
        self._slurm(script)
        with self._asking:
            self._unread.discard(name)

    def _slurm(self, script: str) -> str:
        try:
            return self.shell.run(script)
        except ScriptFailed as error:
            raise TransientError(error.message, remedy="Check that `squeue` works there.") from None


def _refusal(error: ScriptFailed) -> UnavailableError:
    said = "; ".join(
        line.removeprefix("sbatch: ").removeprefix("error: ") for line in error.said.splitlines()
    )
    if _BUSY.search(said):
        return TransientError(f"Slurm cannot take the job now: {said}")
    remedy = "Compare the hardware, timeouts and the backend's options with `sinfo -o '%P %l %c %m %G'`."
    kind = NoCapacityError if re.search("gres|node configuration", said) else UnavailableError
    return kind(f"Slurm refused the job: {said}", remedy=remedy)
