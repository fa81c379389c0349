import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.project import REPOSITORY

FOLDER = REPOSITORY / "kernels" / "softmax"
# Logits reach 87 before a result underflows, and multiply each rounding of the scale by that much.
RTOL = {"float32": 5e-5, "bfloat16": 4e-3, "float16": 5e-4}


@pytest.fixture(scope="session")
def softmax():
    """The study's modules by name, and `check` to hold a result to the reference."""
    torch = pytest.importorskip("torch")
    names = ("cases", "controls", "cpu", "cuda", "faults")
    modules = {name: SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py"))) for name in names}

    def check(y, x):
        assert y.dtype == x.dtype
        limits = torch.finfo(x.dtype)
        atol = max(limits.tiny * limits.eps, 1e-37)
        expected = modules["cases"].reference(x.double())
        rtol = RTOL[str(x.dtype).removeprefix("torch.")]
        torch.testing.assert_close(y.double(), expected, rtol=rtol, atol=atol, equal_nan=True)

    return SimpleNamespace(**modules, check=check)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    def run(*archs, env=None):
        out = tmp_path_factory.mktemp("build")
        command = [sys.executable, FOLDER / "build.py", "--out", out, "--archs", *map(str, archs)]
        return out, subprocess.run(command, env=env, capture_output=True, text=True)

    return run
