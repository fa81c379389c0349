import json
from pathlib import Path

import pytest

import gpurun
from tests.support.project import Project

OWN_SAMPLES = """
    params: {times: '{"old": 100}', size: 1}
    phases:
      time:
        env: {TIMES: "${{ params.times }}", SIZE: "${{ params.size }}"}
        run: python timing.py
"""
SCRIPT = """
    import json, os
    results = {
        name: {"samples_us": [us * (1 + 0.002 * (i % 3)) for i in range(20)]}
        for name, us in json.loads(os.environ["TIMES"]).items()
    }
    cases = [{"case": {"size": os.environ["SIZE"]}, "results": results}]
    json.dump({"cases": cases}, open(os.environ["GPURUN_OUT"] + "/metrics.json", "w"))
"""


@pytest.fixture
def timed(project):
    project.spec(OWN_SAMPLES)
    project.write("timing.py", SCRIPT)
    return lambda size=1, **times: project.apply(
        "--set", f"times={json.dumps(times)}", "--set", f"size={size}"
    )


def test_a_regression_exits_1_and_a_gain_does_not(project, timed):
    before, after = timed(a=100, b=100, c=100), timed(a=102, b=120, c=50)
    result = project.run("compare", before["archive"], "latest", "--json", code=1)
    assert [one["verdict"] for one in result.json["changes"]] == ["equivalent", "slower", "faster"]
    assert "Regression: " in result.err and "slower (unchecked)" in result.err
    wide = project.run("compare", before["run_id"], after["dir"], "--margin", "0.3", "--format", "markdown")
    assert wide.out.startswith("No regression found") and "| 2.00× |" in wide.out
    assert "margin" in project.run("compare", "latest", "latest", "--margin", "-1", code=2).err


def test_a_replaced_variant_is_compared_with_the_one_it_replaced(project, timed):
    before, after = timed(control=100, grid=80), timed(**{"control": 100, "[red]row|": 40})
    comparison = gpurun.compare(before["archive"], after["archive"])
    assert [(one.was, one.speedup) for one in comparison.changes] == [("control", 1), ("grid", 2)]
    assert "grid → [red]row|" in project.run("compare", before["run_id"], "latest").out
    paired = project.run(
        "compare", before["run_id"], "latest", "--variant", "grid=control", "--json", code=1
    ).json
    assert [(one["was"], one["variant"]) for one in paired["changes"]] == [("grid", "control")]
    assert len(paired["unmatched"]) == 2
    assert (
        "no variant 'gird'"
        in project.run("compare", before["run_id"], "latest", "--variant", "gird=x", code=2).err
    )


def test_runs_with_nothing_in_common_are_refused(project, timed):
    before = timed(a=100)
    timed(size=2, a=100)
    assert "no timed case in common" in project.run("compare", before["run_id"], "latest", code=2).err
    project.spec("phases: {only: {run: 'true'}}")
    project.apply()
    assert "has no timings" in project.run("compare", "latest", before["run_id"], code=2).err


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    """Real runs of one benchmark: as it is, slower, in another mode, and wrong."""
    project = Project(tmp_path_factory.mktemp("compare"))
    project.write(
        "k.py",
        """
        import os, time, torch
        def inputs(device): return torch.randn(1001)
        def reference(x): return x * 2
        def kernel(x):
            time.sleep(float(os.environ["DELAY"]))
            return x * int(os.environ["FACTOR"])
        """,
    )
    project.spec(
        """
        params: {delay: 0.0, factor: 2, mode: warm}
        env: {DELAY: "${{ params.delay }}", FACTOR: "${{ params.factor }}"}
        hardware: {default: {cpu: 1}}
        phases:
          check:
            oracle: {inputs: "k.py:inputs", reference: "k.py:reference", variants: {mine: "k.py:kernel"}}
          bench: {benchmark: {oracle: check, mode: "${{ params.mode }}", processes: 4, budget: 1s}}
        """
    )
    changes = {"plain": "delay=0", "slower": "delay=0.03", "cold": "mode=cold", "wrong": "factor=3"}
    return project, {
        name: project.apply("--set", one, code=int(name == "wrong")) for name, one in changes.items()
    }


def test_real_benchmarks(benchmarks):
    project, runs = benchmarks

    def compare(other, *options, code):
        return project.run("compare", runs["plain"]["archive"], runs[other]["run_id"], *options, code=code)

    assert not compare("plain", "--json", code=0).json["regressed"]
    (change,) = compare("slower", "--json", code=1).json["changes"]
    assert (change["verdict"], change["checked"]) == ("slower", True)
    assert "the mode was warm and is now cold" in compare("cold", code=2).err
    assert "the mode was warm" in compare("cold", "--allow-unlike", code=None).out
    assert "bench has no timings in the second run" in compare("wrong", code=1).out
    samples = Path(runs["slower"]["phases"]["bench"]["out"], "samples.json")
    samples.chmod(0o644)
    samples.write_text(samples.read_text().replace('"margin": 0.01', '"margin": 900'))
    assert "does not match the SHA-256" in compare("slower", code=1).err
