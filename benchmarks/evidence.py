"""Sealing and verifying a large run, beside tar and sha256sum on the same files in the same run.

    python benchmarks/evidence.py [--megabytes 1000] [--repeats 3]

The outputs are what experiments leave: float32 and bfloat16 weights, already compressed data, CSV and
many small files. Sealing includes gpurun's own verification of the result. Each figure is the best of
the repeats, whole processes timed. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MEGABYTE = 1_000_000
MEMORY_TARGET = 150 * MEGABYTE
SEAL = """
import sys
from pathlib import Path
from gpurun.engine.seal import seal
from gpurun.evidence.run import read_run
seal(read_run(Path(sys.argv[1])), Path(sys.argv[2]))
"""


def weights(source: random.Random, width: int) -> bytes:
    """Little-endian floats near zero: a random mantissa under a few signs and exponents."""
    exponents = bytes(source.choice((0x3B, 0x3C, 0x3C, 0x3D, 0xBB, 0xBC, 0xBC, 0xBD)) for _ in range(256))
    data = bytearray(source.randbytes(MEGABYTE))
    data[width - 1 :: width] = data[width - 1 :: width].translate(exponents)
    return bytes(data)


def table(source: random.Random) -> bytes:
    rows = (f"{step},train,{source.random():.6f},{source.gauss(0, 1):.4f},0.0003\n" for step in range(32_000))
    return "".join(rows).encode()[:MEGABYTE]


def make_outputs(out: Path, megabytes: int) -> None:
    source = random.Random(0)
    # Deflate looks back 32 KB, so it cannot tell that these repeat.
    tables = [table(source) for _ in range(4)]
    kinds: dict[str, tuple[float, Callable[[], bytes]]] = {
        "model.f32": (0.30, lambda: weights(source, 4)),
        "model.bf16": (0.20, lambda: weights(source, 2)),
        "images.zip": (0.20, lambda: source.randbytes(MEGABYTE)),
        "steps.csv": (0.28, lambda: source.choice(tables)),
    }
    for name, (share, block) in kinds.items():
        with open(out / name, "wb") as file:
            for _ in range(round(share * megabytes)):
                file.write(block())
    (out / "small").mkdir()
    for index in range(2 * megabytes):
        start = source.randrange(900_000)
        (out / "small" / f"{index}.csv").write_bytes(tables[0][start : start + 10_000])


def measure(command: str | list[str], folder: Path) -> tuple[float, float, int]:
    """Seconds on the clock and on the processors, and peak resident bytes."""
    began = time.perf_counter()
    process = subprocess.Popen(command, shell=isinstance(command, str), cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak


def compare(scratch: Path, megabytes: int, repeats: int) -> bool:
    gpurun = [sys.executable, "-m", "gpurun"]
    producer = [sys.executable, str(Path(__file__).resolve()), "--produce", "--megabytes", str(megabytes)]
    spec = {"version": 1, "name": "evidence", "phases": {"produce": {"run": producer}}}
    (scratch / "project").mkdir()
    (scratch / "project" / "spec.yaml").write_text(json.dumps(spec))
    applied = subprocess.check_output(
        [*gpurun, "apply", "spec.yaml", "--json"],
        cwd=scratch / "project",
        env={**os.environ, "GPURUN_HOME": str(scratch / "home")},
    )
    run = Path(json.loads(applied)["dir"])
    (scratch / "bag").symlink_to(run)
    rows = [
        (
            "seal",
            1.5,
            "find bag/ -type f -exec sha256sum {} + > sums && tar czf stock.tar.gz sums bag/*",
            [sys.executable, "-c", SEAL, str(run), "ours.tar.gz"],
        ),
        (
            "verify",
            1.0,
            "cd fresh && tar xzf ../stock.tar.gz && sha256sum --quiet -c sums",
            [*gpurun, "verify", "ours.tar.gz"],
        ),
    ]
    met = True
    print(f"{megabytes} MB of outputs, {os.cpu_count()} cores")
    for name, target, theirs, ours in rows:
        stock, own = [], []
        for _ in range(repeats):
            measure("rm -rf fresh && mkdir fresh", scratch)
            stock.append(measure(theirs, scratch))
            own.append(measure(ours, scratch))
        peak = max(memory for _, _, memory in own)
        ratio = min(stock)[0] / min(own)[0]
        times = ["{:6.2f} s ({:5.1f} s CPU)".format(*min(found)) for found in (stock, own)]
        met &= ratio >= target and peak < MEMORY_TARGET
        print(
            f"{name:7} stock {times[0]}   gpurun {times[1]}   "
            f"{ratio:.1f}x (target {target:g}x)   peak {peak / MEGABYTE:.0f} MB (target 150)"
        )
    sizes = [(scratch / name).stat().st_size / MEGABYTE for name in ("stock.tar.gz", "ours.tar.gz")]
    print("size    stock {:.0f} MB   gpurun {:.0f} MB".format(*sizes))
    return met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--produce", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.produce:
        make_outputs(Path(os.environ["GPURUN_OUT"]), options.megabytes)
        return
    with tempfile.TemporaryDirectory(prefix="gpurun-evidence-") as scratch:
        sys.exit(0 if compare(Path(scratch), options.megabytes, options.repeats) else 1)


if __name__ == "__main__":
    main()
