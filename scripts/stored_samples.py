"""Make tests/samples/: a real run's signed archive, and one record of each format that no archive holds.

    python scripts/stored_samples.py

The samples stand for what users have on their disks. Once a format has been released, a change that
keeps its sample from opening needs a new version of the format, and not a new sample.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "tests" / "samples"
SPEC = """\
version: 1
name: sample
description: A little of everything that an archive can hold.
params: {sizes: [257, 4096]}
backends: {local: {price_per_hour: 36}}
phases:
  prepare:
    run: |
      echo preparing
      cp "$GPURUN_OUT"/../../../../{job.json,events.jsonl} "$KEEP"
      echo 42 > "$GPURUN_OUT/answer.txt"
      echo 1 > "$GPURUN_OUT/100%.txt"
      echo 2 > "$GPURUN_OUT/scratch.tmp"
    pass_env: [KEEP]
    cache: true
    timeout: 1m
  sweep:
    matrix: {rate: [1, 2]}
    candidates: {device_batch_size: [8]}
    run: |
      echo '{"loss": 0.'${{ matrix.rate }}'5}' > "$GPURUN_OUT/metrics.json"
    expect: [metrics.loss < 0.5]
    timeout: 1m
  flaky: {run: "echo 'it went wrong'; exit 3", allow_failure: true, timeout: 1m}
  on_gpu: {run: nvidia-smi, when: machine.gpu, timeout: 1m}
  check:
    needs: [prepare]
    timeout: 5m
    oracle:
      inputs: kernel.py:inputs
      reference: kernel.py:once
      variants: {often: "kernel.py:often", once: "kernel.py:once"}
      must_fail: {negated: "kernel.py:negated"}
      cases: {size: [1, 33]}
  bench:
    timeout: 5m
    benchmark:
      oracle: check
      baseline: often
      processes: 3
      budget: 0.2s
      cases: {size: "${{ params.sizes }}"}
    expect:
      - results.once.speedup > 1.5
      - {that: results.once.of_limit > 0.9, when: machine.gpu}
bounds: {cost: 20}
evidence: {exclude: ["*.tmp"]}
"""
KERNEL = """\
import torch


def inputs(device, size):
    return torch.randn(size, device=device)


def once(x):
    return torch.tanh(x)


def often(x):
    return [torch.tanh(x) for _ in range(40)][-1]


def negated(x):
    return -torch.tanh(x)
"""


def make(scratch: Path) -> None:
    project, home, key = scratch / "project", scratch / "home", scratch / "key"
    project.mkdir()
    (project / "spec.yaml").write_text(SPEC)
    (project / "kernel.py").write_text(KERNEL)
    env = {**os.environ, "GPURUN_HOME": str(home), "GPURUN_CONFIG": str(scratch / "none.yaml")}
    env["KEEP"] = str(scratch)  # A job's own files go when its run ends, so a phase copies them here.

    def gpurun(*arguments: str) -> dict[str, str]:
        command = [sys.executable, "-m", "gpurun", *arguments, "--json"]
        result: dict[str, str] = json.loads(subprocess.check_output(command, cwd=project, env=env))
        return result

    run = gpurun("apply", "spec.yaml", "--yes")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key], check=True)
    gpurun("sign", run["archive"], "--key", str(key))
    FOLDER.mkdir(exist_ok=True)
    shutil.copyfile(run["archive"], FOLDER / "run.tar.gz")
    (FOLDER / "allowed_signers").write_text(f"sample {key.with_suffix('.pub').read_text().strip()}\n")
    records = {
        "job": (scratch / "job.json").read_bytes(),
        "event": (scratch / "events.jsonl").read_bytes().splitlines(keepends=True)[1],
        "cache": next(home.glob("cache/phases/*/*.json")).read_bytes(),
        "catalog": (home / "catalog.jsonl").read_bytes().splitlines(keepends=True)[0],
        "local": Path(run["dir"], "private", "local.json").read_bytes(),
        "binding": next(home.glob("bindings/*.json")).read_bytes(),
    }
    for name, raw in records.items():
        (FOLDER / f"{name}.json").write_bytes(raw)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="sample-") as folder:
        make(Path(folder))
