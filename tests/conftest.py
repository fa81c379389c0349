import os
import runpy
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support.project import Project

pytest_plugins = ["gpurun.backends.conformance.plugin"]

GUARD = Path(__file__).parent / "support" / "guard"
runpy.run_path(str(GUARD / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(GUARD), os.environ.get("PYTHONPATH")]))


@cache
def _has_gpu():
    program = shutil.which("nvidia-smi")
    return bool(program) and subprocess.run([program, "-L"], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keep the user's own config, accounts, caches and runs out of the tests."""
    root = tmp_path_factory.mktemp("user")
    os.environ["GPURUN_CONFIG"] = str(root / "config.yaml")
    os.environ["GPURUN_CACHE"] = str(root / "cache")
    os.environ["GPURUN_HOME"] = str(root / "home")
    for name in [name for name in os.environ if name.startswith("MODAL_")]:
        del os.environ[name]
    os.environ["MODAL_CONFIG_PATH"] = str(root / "modal.toml")
    os.environ["MODAL_SERVER_URL"] = os.environ["MODAL_STREAMS_URL"] = "http://127.0.0.1:1"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
