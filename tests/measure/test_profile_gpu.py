"""The profile phase with the real tools, on kernels with planted faults."""

import shutil
import subprocess

import pytest

pytestmark = pytest.mark.gpu

SOURCE = """
__global__ void copy(const float* x, float* y, int n, int fault) {
  __shared__ float tile[256];
  const int i = blockIdx.x * 256 + threadIdx.x;
  tile[255 - threadIdx.x] = i < n + (fault == 1) ? x[i] : 0;
  if (fault == 2) tile[0] = tile[255 - threadIdx.x];
  __syncthreads();
  if (i < n) y[i] = fault == 2 ? x[i] + 0 * tile[0] : tile[255 - threadIdx.x];
}
extern "C" void run(const float* x, float* y, int n, int fault, cudaStream_t stream) {
  copy<<<(n + 255) / 256, 256, 0, stream>>>(x, y, n, fault);
}
"""
FUNCTIONS = """
import ctypes, functools, torch

def inputs(device, n):
    return torch.randn(n, device=device)

def reference(x):
    return 2 * x

def launch(fault, x):
    y = torch.empty_like(x)
    x_at, y_at = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr())
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    ctypes.CDLL("./planted.so").run(x_at, y_at, len(x), fault, stream)
    return 2 * y

sound, overrun, race = (functools.partial(launch, fault) for fault in range(3))
"""
SPEC = """
sources: [k.py, planted.so]
hardware: {default: {gpu: any}}
phases:
  check:
    oracle:
      inputs: k.py:inputs
      reference: k.py:reference
      variants: {sound: k.py:sound, overrun: k.py:overrun, race: k.py:race}
      cases: {n: 1000}
  look:
    profile: {oracle: check, %s}
"""


def profile(project, tool, settings, code):
    if not (shutil.which("nvcc") and shutil.which(tool)):
        pytest.skip(f"needs nvcc and {tool}")
    project.write("planted.cu", SOURCE)
    project.write("k.py", FUNCTIONS)
    flags = ["-arch=native", "-lineinfo", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *flags, "planted.cu", "-o", "planted.so"], cwd=project.root, check=True)
    project.spec(SPEC % f"tool: {tool}, {settings}")
    return project.apply(code=code)["phases"]["look"]


@pytest.mark.parametrize(("check", "guilty"), [("memcheck", "overrun"), ("racecheck", "race")])
def test_a_fault_that_the_oracle_cannot_see_is_found_and_named(project, check, guilty):
    phase = profile(project, "compute-sanitizer", f"checks: [{check}], variants: [sound, {guilty}]", code=1)
    assert phase["metrics"]["checks"][check]["variants"] == [guilty]
    assert "planted.cu:" in phase["metrics"]["reason"]


def test_counters_measure_the_traffic_of_one_call(project):
    phase = profile(project, "ncu", "variants: [sound], cases: {n: 67108864}", code=0)
    (call,) = phase["metrics"]["profiles"]
    assert call["launches"] == 2
    assert call["dram_read_bytes"] == pytest.approx(2 * call["input_bytes"], rel=0.05)
