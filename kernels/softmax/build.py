"""Compile the softmax kernels into plain shared libraries. Needs neither a GPU nor torch."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
NO_COMPILER = (
    "no C++ compiler was found. Install one (`apt install g++`, `dnf install gcc-c++`, or "
    "`xcode-select --install` on macOS), or name one in CXX."
)


def find_cxx() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            sys.exit(f"CXX names {named[0]}, which was not found. Correct it, or unset it to use c++.")
        return named
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    sys.exit(NO_COMPILER)


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")


def cpu_command(cxx: list[str], out: Path) -> list[str]:
    flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared", "-pthread"]
    return [*cxx, *flags, str(SOURCES / "softmax.cpp"), "-o", str(out / "softmax_cpu.so")]


def cuda_command(nvcc: str, archs: list[int], out: Path) -> list[str]:
    # The kernels know only two generations, so the slow front end runs at most twice.
    codes: dict[int, list[str]] = {}
    for arch in sorted(set(archs)):
        codes.setdefault(90 if arch >= 90 else 80, []).append(f"sm_{arch}")
    codes[max(codes)].append(f"compute_{max(codes)}")  # For newer cards, whose driver compiles it.
    targets = [f"-gencode=arch=compute_{level},code=[{','.join(code)}]" for level, code in codes.items()]
    flags = ["-std=c++17", "-O3", "-lineinfo", "--threads=4", "-Xcompiler=-fPIC", "-shared"]
    return [nvcc, *flags, *targets, str(SOURCES / "softmax.cu"), "-o", str(out / "softmax_cuda.so")]


def compile_with(command: list[str]) -> bool:
    print(shlex.join(command), flush=True)
    return subprocess.run(command, check=False).returncode == 0


def version_of(program: list[str], line: int) -> str:
    text = subprocess.run([*program, "--version"], capture_output=True, text=True, check=False).stdout
    return (text.strip().splitlines() or ["unknown"])[line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the libraries")
    parser.add_argument(
        "--archs", type=int, nargs="*", default=[80, 89, 90], help="CUDA architectures; none skips CUDA"
    )
    arguments = parser.parse_args()
    if any(arch < 80 for arch in arguments.archs):
        parser.error("the CUDA kernels need architecture 80 (Ampere) or later")
    arguments.out.mkdir(parents=True, exist_ok=True)

    cxx, nvcc = find_cxx(), find_nvcc() if arguments.archs else None
    commands = [cpu_command(cxx, arguments.out)]
    if nvcc:
        commands.append(cuda_command(nvcc, arguments.archs, arguments.out))
    elif arguments.archs:
        print("nvcc was not found, so only the CPU kernel is built. A GPU needs CUDA 12.4 or later.")
    with ThreadPoolExecutor() as pool:
        if not all(list(pool.map(compile_with, commands))):
            sys.exit("The kernels did not compile. They need C++17 and, for CUDA, nvcc 12.4 or later.")

    metrics = {
        "cxx": version_of(cxx, 0),
        "nvcc": version_of([nvcc], -1) if nvcc else None,
        "archs": arguments.archs if nvcc else [],
    }
    (arguments.out / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
