"""`compare --base` and `bisect` on histories whose truth is known. Each is made in a scratch repository.

    python benchmarks/review/revisions.py comment    a comment in the softmax kernel
    python benchmarks/review/revisions.py short      a comment beside calls so short that a hand-over shows
    python benchmarks/review/revisions.py planted    a slowdown in it: 2% on a GPU, 30% on a CPU
    python benchmarks/review/revisions.py bisect     32 commits, two of which do not build: 5% or 30%

With --gpu the kernel is softmax.cu on the study's large cases, and on a CPU softmax.cpp. `bisect` builds a
dozen times, so it has a small loop in CUDA or C. A slowdown that measures more than it should is too easy to
find, and counts as a miss.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

REPOSITORY = Path(__file__).parents[2]
COMMITS, CULPRIT, BROKEN = 32, 21, (16, 24)
#: How far above its stated size a slowdown may measure.
SLACK = 1.1
SPIN = "__global__ void spin(long cycles) { for (long at = clock64(); clock64() - at < cycles;); }\n"
LINGER = """#include <chrono>
struct Linger {
  static std::chrono::steady_clock::time_point now() { return std::chrono::steady_clock::now(); }
  double share;
  std::chrono::steady_clock::time_point from = now();
  ~Linger() { for (auto took = now() - from; now() - from < took * (1 + share);); }
};
"""
LOOP = {
    "loop.c": """
void scale(const float* x, float* y, long rows) {
  for (long i = 0; i < rows; i++) {
    float s = x[i];
    for (int k = 0; k < 40; k++) s = -s * 1.0f + 0.0f;
    y[i] = 2 * s;
  }
}
void run(const float* x, float* y, long rows) {
  scale(x, y, rows);
}
""",
    "k.py": """
import ctypes, os, torch
def inputs(device): return torch.randn(10_001)
def reference(x): return 2 * x
def loop(x):
    run = ctypes.CDLL(os.environ["BUILT"] + "/loop.so").run
    def call(x):
        y = torch.empty_like(x)
        run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_long(len(x)))
        return y
    return call
""",
    "specs/softmax.yaml": """
version: 1
name: loop
workdir: ..
hardware: {default: {cpu: 1}}
phases:
  build: {run: 'cc -O1 -shared -fPIC loop.c -o "$GPURUN_OUT/loop.so"', cache: true}
  check:
    env: {BUILT: "${{ phases.build.out }}"}
    oracle: {inputs: "k.py:inputs", reference: "k.py:reference", variants: {loop: {setup: "k.py:loop"}}}
  bench: {benchmark: {oracle: check, mode: warm}}
""",
}
CUDA_LOOP = {
    "loop.cu": """
__global__ void scale(const float4* x, float4* y, long rows) {
  const long i = blockIdx.x * long(blockDim.x) + threadIdx.x;
  if (i < rows) { const float4 v = x[i]; y[i] = {2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w}; }
}
void run(const float* x, float* y, long count, cudaStream_t stream) {
  scale<<<count / 1024 + 1, 256, 0, stream>>>((const float4*)x, (float4*)y, count / 4);
}
""",
    "k.py": """
import torch
def inputs(device): return torch.randn(2**26, device=device)
def reference(x): return 2 * x
""",
    "specs/softmax.yaml": """
version: 1
name: loop
workdir: ..
hardware: {default: {gpu: any}}
phases:
  check:
    oracle: {inputs: "k.py:inputs", reference: "k.py:reference", variants: {loop: {cuda: "loop.cu:run"}}}
  bench: {benchmark: {oracle: check}}
""",
}
SHORT = {
    "k.py": """
import torch
def inputs(device, rows): return torch.randn(rows, 1024, device=device)
def reference(x): return torch.softmax(x * 2, -1)
def mine(x): return torch.softmax(x * 2, -1)
""",
    "specs/softmax.yaml": """
version: 1
name: short
workdir: ..
params: {mode: cold}
hardware: {default: {gpu: [any, none], cpu: 1}}
phases:
  check:
    oracle:
      inputs: k.py:inputs
      reference: k.py:reference
      variants: {mine: "k.py:mine"}
      cases: {rows: 3}
  bench:
    benchmark: {oracle: check, cases: {rows: [4, 32, 128]}, budget: 20s, mode: "${{ params.mode }}"}
""",
}


class Subject(NamedTuple):
    file: str
    #: A line in it, what is put before that line to slow it down, and what the file then begins with.
    line: str = ""
    plant: str = ""
    prelude: str = ""
    #: The project. None: the softmax study.
    files: dict[str, str] | None = None
    setting: str | None = None
    comment: str = "//"
    #: The share of its results that have to be `equivalent` while its code is the same.
    settled: float = 0.9


CPP = Subject(
    "kernels/softmax/src/softmax.cpp",
    "  const int64_t wanted =",
    "  Linger linger{AMOUNT};\n",
    LINGER,
    setting="archs=[]",
)
CUDA = Subject(
    "kernels/softmax/src/softmax.cu",
    "    Launch launch(call);\n    switch",
    "    if (call.variant == kRow) spin<<<1, 1, 0, call.stream>>>(AMOUNT);\n",
    SPIN,
    setting="archs=[90]",
)
C_SCALE = Subject("loop.c", "  scale(x, y, rows);", "  scale(x, y, rows * AMOUNT);\n", files=LOOP)
CUDA_SCALE = Subject("loop.cu", "  scale<<<", "  spin<<<1, 1, 0, stream>>>(AMOUNT);\n", SPIN, CUDA_LOOP)
#: Short calls are noisy. What they must not get is a false verdict.
TORCH = Subject("k.py", files=SHORT, comment="#", settled=0.0)
#: On a CPU and on a GPU: the subject, the slowdown, and the share of time or the H100's cycles added for it.
TRIALS = {
    "comment": ((CPP, 0.0, 0.0), (CUDA, 0.0, 0.0)),
    "short": ((TORCH, 0.0, 0.0), (TORCH._replace(setting="mode=end_to_end"), 0.0, 0.0)),
    "planted": ((CPP, 0.3, 0.3), (CUDA, 0.02, 1800)),
    "bisect": ((C_SCALE, 0.3, 0.3), (CUDA_SCALE, 0.05, 11900)),
}


class Scratch:
    def __init__(self, root: Path, subject: Subject) -> None:
        self.root, self.subject, self.file = root, subject, root / subject.file
        self.options = ["--set", subject.setting] if subject.setting else []
        (root / "specs").mkdir()
        if subject.files:
            for path, text in subject.files.items():
                (root / path).write_text(text)
        else:
            shutil.copytree(REPOSITORY / "kernels/softmax", root / "kernels/softmax")
            shutil.copy(REPOSITORY / "specs/softmax.yaml", root / "specs")
        self._original = self.file.read_text()
        assert not subject.plant or self._original.count(subject.line) == 1
        self._git("init", "-q")

    def _git(self, *arguments: str) -> str:
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def commit(self, last_line: str, amount: float = 0.0) -> str:
        text, subject = self._original, self.subject
        if amount:
            slowed = subject.plant.replace("AMOUNT", str(amount)) + subject.line
            text = subject.prelude + text.replace(subject.line, slowed)
        self.file.write_text(f"{text}{last_line}\n")
        self._git("add", "-A")
        self._git("commit", "-qm", last_line)
        return self._git("rev-parse", "HEAD")

    def gpurun(self, *arguments: str) -> Any:
        command = [sys.executable, "-m", "gpurun", *arguments, "specs/softmax.yaml", "--only=bench", "--json"]
        return json.loads(
            subprocess.run([*command, *self.options], cwd=self.root, stdout=subprocess.PIPE).stdout
        )


def no_larger(found: list[Any], slower: float) -> bool:
    sizes = [1 / one["speedup"] - 1 for one in found]
    print(f"planted {slower:.0%}, measured {', '.join(f'{size:.2%}' for size in sizes)}")
    return bool(sizes) and statistics.median(sizes) <= SLACK * slower


def compare(scratch: Scratch, slower: float, amount: float) -> bool:
    scratch.commit(f"{scratch.subject.comment} before")
    scratch.commit(f"{scratch.subject.comment} after", amount)
    found = scratch.gpurun("compare", "--base=HEAD~1")
    planted = [one for one in found["changes"] if slower and one["variant"] in ("row", "cpp")]
    others = Counter(one["verdict"] for one in found["changes"] if one not in planted)
    speedups = [one["speedup"] for one in found["changes"] if one not in planted] or [0]
    print(f"unchanged code: {dict(others)}, from {min(speedups):.3f}x to {max(speedups):.3f}x")
    print(f"slowed code: {[one['verdict'] for one in planted]}")
    if others["slower"] or others["faster"] or found["broken"]:
        return False
    if slower:
        return no_larger(planted, slower) and {one["verdict"] for one in planted} == {"slower"}
    return others.total() > 0 and others["equivalent"] >= scratch.subject.settled * others.total()


def bisect(scratch: Scratch, slower: float, amount: float) -> bool:
    commits = [
        scratch.commit(f"#error {at}" if at in BROKEN else f"// {at}", amount * (at >= CULPRIT))
        for at in range(COMMITS + 1)
    ]
    found = scratch.gpurun("bisect", f"--good={commits[0]}")
    print("tried:", [(commits.index(step["commit"]), step["finding"]) for step in found["steps"]])
    print(f"found {found['commit'] and commits.index(found['commit'])}, planted {CULPRIT}")
    bad = [step for step in found["steps"] if step["finding"] == "bad"]
    return no_larger(bad, slower) and found["commit"] == commits[CULPRIT]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=TRIALS)
    parser.add_argument("--gpu", action="store_true")
    asked, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        subject, slower, amount = TRIALS[asked.what][asked.gpu]
        trial = bisect if asked.what == "bisect" else compare
        met = trial(Scratch(Path(folder), subject), slower, amount)
    print(f"{'met' if met else 'MISSED'}, in {time.monotonic() - began:.0f} s")
    sys.exit(not met)
