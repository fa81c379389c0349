import pytest

from gpurun.worker.failures import classify

CUDA = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB"
XLA = "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: "


@pytest.mark.parametrize(
    ("code", "log", "failure"),
    [
        (1, CUDA, "device_oom"),
        (
            1,
            f"[rank0]: {CUDA}\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
            "device_oom",
        ),
        (1, XLA + "Error allocating device buffer: Attempting to allocate 4.0G", "device_oom"),
        (1, XLA + "XLA:TPU compile permanent error. Ran out of memory in memory space hbm.", "compile_oom"),
        (
            1,
            "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 9",
            "compile_oom",
        ),
        (1, "RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory: you tried", "host_oom"),
        (1, "Traceback (most recent call last):\nMemoryError", "host_oom"),
        (1, "google.api_core.exceptions.TooManyRequests: RESOURCE_EXHAUSTED: quota exceeded", "exit"),
        (1, f"caught {CUDA}, halving\nNameError: name 'modle' is not defined", "exit"),
        (127, "bash: line 1: pyhton: command not found", "exit"),
        (139, "bash: line 2: 4711 Segmentation fault ./a.out", "signal"),
        (-9, "", "signal"),
        (137, "", "exit"),
    ],
)
def test_failure_types(code, log, failure):
    assert classify(code, log)[0] == failure


def test_the_kernels_own_kill_is_a_host_oom():
    assert classify(-9, "", kernel_oom=True)[0] == "host_oom"
