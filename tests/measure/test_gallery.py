"""Each row of the gallery, through the real supervisor and its processes."""

import sys
from importlib import import_module

from tests.support.project import REPOSITORY


def test_each_wrong_kernel_is_caught_for_the_right_reason(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(REPOSITORY / "benchmarks" / "measuring"), *sys.path])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    gallery = import_module("gallery")
    assert sum(len(gallery.shown(room)) for room in gallery.ROOMS) >= 20
    for room in gallery.ROOMS:
        metrics = gallery.under_gpurun(room)
        assert metrics["variants"]["right"]["passed"]
        found = {exhibit.name: gallery.findings(metrics, exhibit.name) for exhibit in gallery.shown(room)}
        assert {
            one.name: found[one.name] for one in gallery.shown(room) if one.reason not in found[one.name]
        } == {}
        (row,) = metrics["cases"]
        assert set(row["results"]) == {name for name, one in metrics["variants"].items() if one["passed"]}
