"""Compile sampler.cu into a library for kernel.py. It needs nvcc, but no GPU."""

from __future__ import annotations

import argparse
import shutil
import subprocess
from pathlib import Path

LIBRARY = "libsampler.so"
# Machine code for Ampere, Ada and Hopper. For any other card from Turing on, the driver compiles the PTX.
_TARGETS = ("arch=compute_75,code=compute_75", "arch=compute_80,code=sm_80", "arch=compute_90,code=sm_90")


def build(folder: Path) -> None:
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        raise SystemExit("error: no nvcc on PATH; install the CUDA toolkit, or run with --set gpu=none")
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC", "--threads=0"]
    targets = [f"-gencode={target}" for target in _TARGETS]
    source = Path(__file__).with_name("sampler.cu")
    if code := subprocess.call([nvcc, *options, *targets, "-o", str(folder / LIBRARY), str(source)]):
        raise SystemExit(f"error: nvcc ended with code {code}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    build(parser.parse_args().out)
