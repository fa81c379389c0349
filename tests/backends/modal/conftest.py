import os
import secrets
import shutil
import subprocess
import threading

import pytest

from tests.backends.modal.bench import Bench


@pytest.fixture(scope="session")
def modal_server(tmp_path_factory):
    """One for the process, since the SDK keeps its first connection for good."""
    lacking = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    if not shutil.which("bwrap"):
        lacking("needs bubblewrap")
    trial = "bwrap --ro-bind / / --unshare-net --unshare-pid --proc /proc true"
    if (result := subprocess.run(trial.split(), capture_output=True, text=True)).returncode:
        lacking(f"bubblewrap cannot make a container here: {result.stderr}")
    from tests.fakes.modal_server import FakeModal

    with FakeModal(tmp_path_factory.mktemp("modal")) as server:
        yield server


@pytest.fixture
def server(modal_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MODAL_")]:
        monkeypatch.delenv(name)
    for name, value in {**modal_server.env, "GPURUN_POLL_INTERVAL": "0.1"}.items():
        monkeypatch.setenv(name, value)
    modal_server.reset()
    yield modal_server
    errors = list(modal_server.errors)
    modal_server.reset()
    # A call that was given up goes on by itself, and must not reach into the next test.
    for thread in threading.enumerate():
        if thread.name.startswith("modal: "):
            thread.join(60)
    assert errors == []


@pytest.fixture
def bench(server, tmp_path):
    return Bench(tmp_path, owner=secrets.token_hex(4))
