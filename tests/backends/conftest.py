import json

import pytest

from tests.backends.servers import Podman, Slurm, Sshd, started


@pytest.fixture(scope="session")
def podman():
    with started(Podman) as server:
        yield server


@pytest.fixture(scope="session")
def slurm():
    with started(Slurm) as server:
        yield server


@pytest.fixture(scope="class")
def sshd():
    with started(Sshd) as server:
        yield server


@pytest.fixture
def configure(project):
    """Give a backend its options in the user's config, and have gpurun poll it often."""

    def write(name, env=(), **options):
        project.config.write_text(json.dumps({"backends": {name: options}}))
        project.env |= {"GPURUN_POLL_INTERVAL": "0.1", **dict(env)}

    return write
