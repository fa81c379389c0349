"""A plugin that keeps the suite cheap on two cores: who runs what, and on how many of them."""

import gc
import os

import pytest

#: Fixtures of a session that take seconds to make.
_COSTLY = ("podman",)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Every process imports torch and all tests here. What that makes would slow each later collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _shared(item):
    """What the test shares with others, which each further process would make again."""
    for name in _COSTLY:
        if name in item.fixturenames:
            return name
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return item.nodeid.partition("::")[0] if any(one[-1].scope == "module" for one in definitions) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # xdist joins a test's groups into a new one, which would split the GPU tests over processes.
        grouped = item.get_closest_marker("xdist_group") or item.get_closest_marker("gpu")
        if (group := _shared(item)) and not grouped:
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def one_core():
    """For a test whose phases import torch, which then starts one thread in each process.

    Phases do not inherit OMP_WAIT_POLICY, so beside other tests their threads would mostly spin.
    """


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Here and not in `one_core`, so that it holds for the fixtures of a module too."""
    cores = sorted(os.sched_getaffinity(0))
    if "one_core" in item.fixturenames and not item.get_closest_marker("gpu"):
        worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        os.sched_setaffinity(0, {cores[worker % len(cores)]})
    try:
        return (yield)
    finally:
        os.sched_setaffinity(0, cores)
