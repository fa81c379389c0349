"""Watching real runs from outside."""

import json
import os
import tarfile
from pathlib import Path

from tests.support.project import wait_for


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def pids_in(path, count):
    """Wait until phases have written `count` pids to a file."""
    wait_for(lambda: path.exists() and path.read_text().count("\n") >= count)
    return [int(word) for word in path.read_text().split()]


def worker_pids(project):
    return [int(path.read_text()) for path in project.home.glob("backends/local/jobs/*/pid")]


def processes_of(project):
    """Everything that runs with this project's home in its environment."""
    needle, found = os.fsencode(project.home) + b"/", []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if needle in Path(f"/proc/{pid}/environ").read_bytes().replace(b"\0", b"/") and is_alive(pid):
                found.append(int(pid))
        except OSError:
            continue
    return found


def log_of(run, phase):
    return Path(run["phases"][phase]["log"]).read_text()


def receipts_of(run, phase):
    folder = Path(run["phases"][phase]["log"]).parents[1]
    return sorted(
        (json.loads(path.read_text()) for path in folder.glob("*/receipt.json")), key=lambda r: r["attempt"]
    )


def archived(run):
    """The archive's files by their path below its folder."""
    with tarfile.open(run["archive"]) as archive:
        return {m.name.partition("/")[2]: archive.extractfile(m).read() for m in archive if m.isfile()}


def statuses(run):
    return {name: phase["status"] for name, phase in run["phases"].items()}
