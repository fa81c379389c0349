import os
import secrets
import shutil

import pytest

from tests.backends.modal.bench import Bench


@pytest.fixture(scope="session")
def modal_server(tmp_path_factory):
    """One for the process, since the SDK keeps its first connection for good."""
    if not shutil.which("bwrap"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs bubblewrap")
    pytest.importorskip("modal_proto", reason="needs the `modal` extra")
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
    assert errors == []


@pytest.fixture
def bench(server, tmp_path):
    return Bench(tmp_path, owner=secrets.token_hex(4))
