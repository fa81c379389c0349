import json
import re
from collections import Counter

import pytest

import gpurun
from gpurun.compiler.compile import Options
from gpurun.compiler.pairing import Pairing, compile_paired
from gpurun.spec.revisions import checked_out, commit_of
from tests.backends.servers import Sshd, started
from tests.support.specs import commit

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
    assert result.err == "Regression: 1 equivalent, 1 slower, 1 faster.\n"
    shown = project.run("compare", "latest~1", "latest", code=1).out
    assert re.findall(r"(\w+) \(unchecked\)", shown) == ["faster", "equivalent", "slower"]
    assert re.search(
        r"\n  b takes 20.0% longer.*\nNext: gpurun diff latest~1 latest\n$", shown.replace("'", "")
    )
    wide = project.run("compare", before["run_id"], after["dir"], "--margin", "0.3", "--format", "markdown")
    assert wide.out.startswith("No regression found") and "| 2.00× |" in wide.out
    assert "margin" in project.run("compare", "latest", "latest", "--margin", "-1", code=2).err


def test_an_open_verdict_says_how_bad_it_could_be(project, timed):
    timed(a=100, b=100), timed(a=105, b=100)
    shown = project.run("compare", "latest~1", "latest").out
    assert re.search(r"1 inconclusive.*\n  a may take up to 5\.\d% longer on size=1", shown)
    assert "a may take up to" in project.run("compare", "latest~1", "latest", "--format", "markdown").out
    assert "may take" not in project.run("compare", "latest~1", "latest", "--margin", "0.1").out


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


KERNEL = """
    import os, time, torch, helper
    def inputs(device, n): return torch.randn(n * helper.SIZE), 2
    def reference(x, k): return x * k
    def close(got, wanted, *args): assert torch.allclose(got.double(), wanted.double())
    def same(x, k):
        assert len(x) == 1001, "not the working tree's inputs"
        time.sleep(0.002)
        return x * k
    def mine(x, k, n):
        delay = float(open(os.environ["BUILT"] + "/delay").read())
        return lambda x, k: time.sleep(delay) or x * k
    def mended(x, k): return x * k if helper.SIZE == 1 else x
    def crashed(x, k): return x * k if helper.SIZE == 1 else os.abort()
"""
PAIRED = """
    params: {delay: 0.001}
    hardware: {default: {cpu: 1}}
    phases:
      build: {run: 'echo ${{ params.delay }} > "$GPURUN_OUT/delay"', cache: true}
      check:
        env: {BUILT: "${{ phases.build.out }}"}
        oracle:
          inputs: k.py:inputs
          reference: k.py:reference
          compare: k.py:close
          cases: {n: [1001]}
          variants:
            {same: "k.py:same", mine: {setup: "k.py:mine"}, mended: "k.py:mended", crashed: "k.py:crashed"}
      bench: {benchmark: {oracle: check, mode: warm, processes: 4, budget: 1s}, expect: ["false"]}
    evidence: {copy: {build/delay: copied}}
"""


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.gpu
def test_revisions_share_a_card_and_their_processes_start_side_by_side(project):
    kernel = """
        import torch
        def inputs(device): return torch.randn(1 << 24, device=device)
        def reference(x): return -x
        def mine(x): return -x
    """
    project.write("k.py", kernel)
    project.spec("""
        hardware: {default: {gpu: any}}
        phases:
          check: {oracle: {inputs: "k.py:inputs", reference: "k.py:reference", variants: {mine: "k.py:mine"}}}
          bench: {benchmark: {oracle: check}}
    """)
    commit(project.root)
    project.write("k.py", kernel.replace("mine(x): return -x", "mine(x): return -x.clone()"))
    found = project.run("compare", "--base", "HEAD", "spec.yaml", "--json", code=1).json
    assert [one["verdict"] for one in found["changes"]] == ["slower"]
    assert "Traceback" not in project.run("logs", "latest", "bench").out
    assert "gpurun.benchmark/4" in project.run("verify", "latest").out


@pytest.mark.slow
def test_a_revision_is_measured_beside_the_working_tree(one_core, project):
    project.write("k.py", KERNEL)
    project.write("helper.py", "SIZE = 7")
    project.spec(PAIRED)
    commit(project.root)
    project.write("helper.py", "SIZE = 1")
    project.spec(PAIRED.replace("0.001", "0.02"))
    before = everything_in(project.root)
    result = project.run("compare", "--base", "HEAD", "spec.yaml", "--margin", "0.5", "--json", code=1)
    found = result.json
    assert everything_in(project.root) == before
    verdicts = {one["variant"]: one["verdict"] for one in found["changes"]}
    assert verdicts.pop("same") in ("equivalent", "inconclusive") and verdicts == {"mine": "slower"}
    assert {(one["side"], one["variant"], one["cause"]) for one in found["setbacks"]} == {
        ("before", "mended", "value"), ("before", "crashed", "crash"),
    }  # fmt: skip
    assert not found["broken"] and "working tree's inputs and oracle: k.py:inputs" in found["oracle"]
    assert (
        gpurun.compare(found["archive"]).changes == gpurun.compare(found["run_id"], home=project.home).changes
    )
    assert "gpurun.benchmark/3" in project.run("verify", found["archive"]).out
    assert {row["variant"] for row in gpurun.results(home=project.home)} == {
        None,
        "same",
        "mine",
        "mended",
        "crashed",
    }

    samples = next(project.home.glob("runs/*/phases/bench/*/out/samples.json"))
    samples.chmod(0o644)
    samples.write_text(samples.read_text().replace('"margin": 0.5', '"margin": 900'))
    assert "does not match the SHA-256" in project.run("compare", "latest", code=1).err


TAKING_TURNS = """
    import glob, os, torch, slow_import
    def inputs(device):
        os.environ["SAW_INPUTS"] = "1"
        return torch.randn(200_001)
    def reference(x): return x * 2
    def state(path):
        try: return open(path).read().rpartition(") ")[2][0]
        except OSError: return "gone"
    def mine(x):
        log = os.environ["CALLS"]
        others = {line.split()[0] for line in open(log)} - {str(os.getpid())}
        threads = [(pid, path) for pid in others for path in glob.glob(f"/proc/{pid}/task/*/stat")]
        spinning = any(state(path) == "R" for pid, path in threads if f"task/{pid}/" not in path)
        imported, beside_oracle = os.environ["IMPORTER"] == str(os.getpid()), "SAW_INPUTS" in os.environ
        with open(log, "a") as file:
            print(os.getpid(), "SIDE", spinning, imported, beside_oracle, file=file)
        return x * 2
"""


@pytest.mark.slow
def test_on_a_cpu_both_sides_are_called_alike_and_neither_spins_in_the_others_turn(project, tmp_path):
    log = tmp_path / "calls"
    log.touch()
    project.write("slow_import.py", "import os; os.environ['IMPORTER'] = str(os.getpid())")
    project.write("k.py", TAKING_TURNS.replace("SIDE", "before"))
    project.spec(f"""
        hardware: {{default: {{cpu: 2}}}}
        phases:
          check:
            env: {{CALLS: "{log}"}}
            oracle:
              inputs: k.py:inputs
              reference: k.py:reference
              preload: [slow_import]
              variants: {{mine: "k.py:mine"}}
          bench: {{benchmark: {{oracle: check, processes: 2, budget: 1s}}}}
    """)
    commit(project.root)
    project.write("k.py", TAKING_TURNS.replace("SIDE", "after"))
    project.run("compare", "--base", "HEAD", "spec.yaml", "--margin", "100")
    calls = [line.split() for line in log.read_text().splitlines()]
    last = list(dict.fromkeys(pid for pid, *_ in calls))[-2:]
    timed = [call[1:] for call in calls if call[0] in last]
    assert {tuple(call) for call in timed} == {(side, *["False"] * 3) for side in ("before", "after")}
    # The control has one first call of its own.
    sides = Counter(side for side, *_ in timed)
    assert sides["before"] >= 9 and abs(sides["after"] - sides["before"]) <= 3


@pytest.mark.slow
def test_a_comparison_tells_of_its_benchmarks_warnings_and_a_revision_may_lack_a_preload(one_core, project):
    project.write("k.py", KERNEL)
    project.write("helper.py", "SIZE = 1")
    spec = """
        phases:
          check:
            oracle:
              inputs: k.py:inputs
              reference: k.py:reference
              cases: {n: [1001]}
              preload: []
              variants: {same: "k.py:same", never: {call: "k.py:same", when: "false"}}
          bench: {benchmark: {oracle: check, baseline: never, mode: warm, processes: 2, budget: 0.1s}}
    """
    project.spec(spec)
    commit(project.root)
    project.write("new.py", "")
    project.spec(spec.replace("preload: []", "preload: [new]"))
    found = project.run("compare", "--base", "HEAD", "spec.yaml", "--margin", "100", "--json").json
    assert [one["variant"] for one in found["changes"]] == ["same"]
    assert "bench: the baseline never was skipped, so same stands in for it" in found["notes"]


def test_what_the_host_times_gets_a_cpus_margin_between_revisions(project):
    project.write("k.py", KERNEL)
    project.spec("""
        hardware: {default: {gpu: [any, none]}, plain: {cpu: 1}}
        phases:
          check: {oracle: {inputs: "k.py:inputs", reference: "k.py:reference", variants: {same: "k.py:same"}}}
          device: {benchmark: {oracle: check}}
          host: {benchmark: {oracle: check, mode: end_to_end}}
          wide: {benchmark: {oracle: check, mode: end_to_end, margin: 10%}}
          cpu: {hardware: plain, benchmark: {oracle: check}}
    """)
    commit(project.root)
    with checked_out(project.root, commit_of(project.root, "HEAD"), "HEAD") as head:
        plan = compile_paired(
            project.root / "spec.yaml", Options(), Pairing([head], {head.commit: Options()})
        )
    margins = [plan.phases[name].measure.margin for name in ("device", "host", "wide", "cpu")]
    assert margins == [0.01, 0.05, 0.1, 0.05]


def test_revisions_of_a_tuned_variant_on_another_machine(project):
    kernel = """
        import time, torch
        def inputs(device): return torch.randn(1001)
        def reference(x): return -x
        def mine(x, pause):
            time.sleep(pause * 0.001)
            return -x
    """
    project.write("k.py", kernel)
    project.write(
        "tuned.json",
        json.dumps({"version": 1, "cases": [{"case": {}, "best": {"pause": 2}}]}),
    )
    project.spec("""
        hardware: {default: {cpu: 1}}
        phases:
          check:
            oracle:
              inputs: k.py:inputs
              reference: k.py:reference
              variants:
                mine: {call: "k.py:mine", config: {pause: 1}}
                filed: {call: "k.py:mine", config: {tuned: tuned.json}}
                tuned: {call: "k.py:mine", config: {tuned: search}}
          search: {tune: {oracle: check, variant: mine, space: {pause: [1]}, processes: 1, budget: 0.1s}}
          bench: {benchmark: {oracle: check, mode: warm, processes: 4, budget: 2s}}
    """)
    commit(project.root)
    project.write(
        "tuned.json", (project.root / "tuned.json").read_text().replace('"pause": 2', '"pause": 50')
    )
    with started(Sshd) as sshd:
        project.config.write_text(json.dumps({"backends": {"ssh": sshd.options}}))
        options = "--backend", "ssh", "--margin", "0.5", "--json"
        found = project.run("compare", "--base", "HEAD", "spec.yaml", *options, code=1).json
    assert [one["variant"] for one in found["changes"] if one["verdict"] == "slower"] == ["filed"]
    assert "launches just" not in project.run("logs", "latest", "bench").out
    assert "gpurun.benchmark/3" in project.run("verify", found["archive"]).out
