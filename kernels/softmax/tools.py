"""Find out which optional tools work on this GPU, so that the study can skip what it cannot do.

Being installed is not enough: many hosts deny access to counters, and some sandboxes refuse both profilers.
"""

from __future__ import annotations

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EMPTY_KERNEL = """
import ctypes, sys
probe = ctypes.CDLL(sys.argv[1]).softmax_probe
probe.restype = ctypes.c_char_p
error = probe()
sys.exit(error and error.decode())
"""


def obstacle(library: Path, tool: str, *options: str) -> str | None:
    """Why the tool cannot watch an empty kernel, or None if it can."""
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    program = shutil.which(tool) or shutil.which(tool, path=f"{home}/bin")
    if not program:
        return "it is not installed"
    command = [program, *options, sys.executable, "-c", EMPTY_KERNEL, str(library)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=40)
    except subprocess.TimeoutExpired:
        return "it did not finish an empty kernel in 40 s"
    if result.returncode == 0:
        return None
    errors = [line for line in (result.stdout + result.stderr).splitlines() if "error" in line.lower()]
    return errors[0].strip("= ") if errors else f"exit code {result.returncode}"


def cudnn_obstacle() -> str | None:
    # torch's wheels bring it as a package; importing torch to ask would take seconds.
    in_wheel = any(any(Path(folder).glob("nvidia/cudnn/lib/libcudnn.so.*")) for folder in sys.path)
    return None if in_wheel or ctypes.util.find_library("cudnn") else "it is not installed"


def main() -> None:
    library = Path(os.environ["SOFTMAX_BUILD"]) / "softmax_cuda.so"
    if not library.exists():
        sys.exit(
            "This machine has a GPU, but the CUDA kernels were not built: nvcc was missing, or `archs` was "
            "empty. Install the CUDA toolkit (12.4 or later) and put nvcc on PATH, or hide the GPU with "
            "CUDA_VISIBLE_DEVICES= to measure the CPU."
        )
    with ThreadPoolExecutor() as pool:
        ncu = pool.submit(obstacle, library, "ncu", "--clock-control=none", "--metrics=dram__bytes_read.sum")
        sanitizer = pool.submit(obstacle, library, "compute-sanitizer", "--error-exitcode=1")
        obstacles = {"cudnn": cudnn_obstacle(), "ncu": ncu.result(), "sanitizer": sanitizer.result()}
    for name, why in obstacles.items():
        print(f"{name}: left out, because {why}" if why else f"{name}: available")
    metrics = {name: why is None for name, why in obstacles.items()}
    Path(os.environ["GPURUN_OUT"], "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
