"""All that the released version stored is put to use. A failure here is one on every user's disk."""

import json
from pathlib import Path

import pytest

import gpurun
from gpurun.report.page import render_page
from gpurun.store.home import Home
from tests.fakes.nvidia import FakeNvidia
from tests.support.released import INDEX, RUNS, SAMPLES, Released
from tests.support.watching import receipts_of, statuses

#: The ingredients of a cache key that are the machine's, and so differ from where the samples were made.
MACHINE = ("the interpreter", "the packages", "the program ")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """For tests that only read."""
    return Released(tmp_path_factory.mktemp("released"))


@pytest.fixture
def released(tmp_path):
    return Released(tmp_path)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "detached"])
def test_its_archives_verify_and_open(stored, name):
    result = gpurun.verify(stored.archive(name))
    assert (result.problems, result.status) == ((), INDEX["runs"][name]["status"])
    with Home(stored.home).open(stored.archive(name)) as run:
        assert render_page(run) == render_page(Home(stored.home).read(RUNS[name]))


def test_revisions_and_tuned_variants_of_the_third_method_verify_and_compare():
    """`compare --base` made it at that commit, on a kernel whose pause was doubled."""
    archive = SAMPLES.with_name("40a178f") / "revisions.tar.gz"
    result = gpurun.verify(archive)
    assert result.problems == () and any("gpurun.benchmark/3" in claim for claim in result.proved)
    changes = gpurun.compare(archive).changes
    assert [(one.variant, one.verdict) for one in changes] == [("mine", "slower"), ("tuned", "slower")]


def test_its_signature_holds():
    assert gpurun.verify(SAMPLES / "run.tar.gz", SAMPLES / "allowed_signers").signer.principal == "sample"


def test_its_specs_keep_their_digests(stored):
    assert {name: gpurun.compile_spec(stored.root / name).digest for name in INDEX["digests"]} == INDEX[
        "digests"
    ]


def test_its_saved_plan_applies(released):
    run = gpurun.apply(released.root / "saved.plan", yes=True, home=released.home)
    assert (run.status, run.plan.digest) == ("complete", INDEX["digests"]["steps.yaml"])


def test_its_failed_run_resumes_from_its_checkpoint_and_adds_to_its_ledger(released):
    before = Home(released.home).read(RUNS["resumed"]).total.cost
    run = released.run("resume", RUNS["failed"], "--yes", "--json").json
    assert [phase["attempts"] for phase in run["phases"].values()] == [1, 2, 1]
    assert run["phases"]["middle"]["metrics"] == {"tries": 2}
    assert Path(run["phases"]["last"]["out"], "copy.pt").read_text() == "weights\n"
    assert run["ledger"]["total"]["cost"] > before > 0
    assert gpurun.verify(run["archive"]).status == "complete"


def test_its_archive_reruns_in_a_new_home_and_brings_its_ledger(stored, project):
    before = Home(stored.home).read(RUNS["resumed"]).total.cost
    run = project.run("rerun", stored.archive("resumed"), "--yes", "--json").json
    assert (run["previous"], run["digest"]) == (RUNS["resumed"], INDEX["digests"]["steps.yaml"])
    assert run["ledger"]["total"]["cost"] == pytest.approx(before + run["ledger"]["cost"])


def test_the_events_of_its_detached_job_are_collected(released):
    jobs = released.home.glob("backends/local/jobs/*/events.jsonl")
    job = next(events for events in jobs if b'"middle"' in events.read_bytes())
    run = released.run("resume", RUNS["detached"], "--yes", "--json").json
    assert statuses(run) == dict.fromkeys(["first", "middle", "last"], "complete")
    (middle,) = receipts_of(run, "middle")
    assert (middle["job"], middle["metrics"]) == (job.parent.name, {"tries": 1})
    assert gpurun.verify(run["archive"]).status == "complete"


@pytest.mark.slow
def test_its_cached_results_of_every_kind_are_reused(released, tmp_path):
    released.env |= FakeNvidia(tmp_path / "cards", ["NVIDIA H100 80GB HBM3"] * 2).env
    released.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    probe = released.apply("--only", "build", spec="cached.yaml", env={"GPURUN_HOME": str(tmp_path / "new")})
    parts = receipts_of(probe, "build")[0]["cache"]["parts"]
    here = {name: value for name, value in parts.items() if name.startswith(MACHINE)}
    for path in released.home.glob("cache/phases/*/*.json"):
        entry = json.loads(path.read_text())
        kept = {name: value for name, value in entry["parts"].items() if not name.startswith(MACHINE)}
        path.write_text(json.dumps(entry | {"parts": kept | here}))
    run = released.apply(spec="cached.yaml")
    for name in ("build", "link[level=1]", "link[level=2]", "check", "sanitize"):
        assert run["phases"][name]["cache_reason"] is None, name
        assert receipts_of(run, name)[0]["cache"]["reused"] == RUNS["cached"]


def test_its_catalog_spares_the_shapes_that_did_not_fit(released):
    run = gpurun.apply(released.root / "mishaps.yaml", only=["shapes"], home=released.home)
    assert [r.scope["candidate"]["device_batch_size"] for r in run.phases["shapes"].receipts] == [8]
