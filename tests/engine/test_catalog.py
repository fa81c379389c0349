import hashlib
import json
from pathlib import Path

from tests.support.watching import receipts_of

LAUNCH = """
    echo "$BATCH" >> "$TRACE"
    [ "$BATCH" -le 8 ] || { echo "$EARLY"; exit 1; }
    touch "$GPURUN_STARTED"
    [ -z "$LATE" ] || { echo "$LATE"; exit 1; }
"""
OOM = "torch.OutOfMemoryError: CUDA out of memory."
PARTS = {"code": "c", "hardware": "h", "model": {"layers": 2}, "features": []}


def _launch(project, batches, early=OOM, late="", code=0):
    """The batch sizes that were tried, and the run's output."""
    project.write("launch.sh", LAUNCH)
    trace = project.home.with_name("trace")
    trace.write_text("")
    project.spec(f"""
        phases:
          train:
            candidates: {{device_batch_size: {batches}}}
            signature: {json.dumps(PARTS)}
            env: {{TRACE: {trace}, EARLY: "{early}", LATE: "{late}"}}
            run: BATCH=${{{{ candidate.device_batch_size }}}}; . ./launch.sh
    """)
    result = project.run("apply", "spec.yaml", "--json", code=code)
    return [int(word) for word in trace.read_text().split()], result


def _hash(batch):
    parallelism = {"tp_degree": 1, "ep_degree": 1, "dp_degree": 1, "grad_accum_steps": 1, "fsdp": False}
    parallelism.update(gradient_checkpointing=False, device_batch_size=batch)
    text = json.dumps({**PARTS, "parallelism": parallelism}, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _outcomes(project):
    records = map(json.loads, project.run("catalog", "export").out.splitlines())
    return {record["signature_hash"]: record["startup"] for record in records}


def test_the_second_run_starts_with_the_shape_that_works(project):
    tried, first = _launch(project, [32, 64, 16, 8, 4])
    assert tried == [32, 16, 8]
    assert (
        "device_batch_size=64 goes behind the others: the same shape with device_batch_size=32" in first.err
    )
    assert first.json["phases"]["train"]["candidate"]["device_batch_size"] == 8
    failed = {"outcome": "fail", "failure_type": "device_oom"}
    passed = {"outcome": "pass", "failure_type": None}
    assert _outcomes(project) == {_hash(32): failed, _hash(16): failed, _hash(8): passed}
    tried, second = _launch(project, [32, 64, 16, 8, 4])
    assert tried == [8]
    assert len(receipts_of(second.json, "train")[0]["startup"]["moved"]) == 3
    assert _launch(project, [128, 32], code=1)[0] == [128, 32]  # None is ever dropped.


def test_only_resource_failures_during_start_up_count(project):
    assert _launch(project, [16, 8], early="NameError: modle", code=1)[0] == [16]
    assert _outcomes(project) == {}
    assert _launch(project, [8, 4], late=OOM, code=1)[0] == [8]
    assert _outcomes(project)[_hash(8)]["outcome"] == "pass"


def test_a_shared_catalog_needs_only_hashes_and_the_latest_record_wins(project):
    records = [(8, "pass"), (8, "crashed"), (4, "fail"), (4, "pass")]
    lines = [
        json.dumps({"signature_hash": _hash(n), "startup": {"outcome": outcome}}) for n, outcome in records
    ]
    project.write("team.jsonl", "\r\n".join(lines).encode("utf-8-sig"))
    project.run("catalog", "import", "team.jsonl")
    assert _launch(project, [8, 4, 2])[0] == [4]
    assert _hash(8)[:12] in project.run("catalog").out
    project.run("catalog", "forget", _hash(8)[:10])
    assert _launch(project, [8, 4, 2])[0] == [8]
    project.run("catalog", "forget", "ffffffff", code=2)
    assert project.run("catalog", "forget", "--all", "--json").json == {"forgotten": 2}


def test_a_bad_import_names_its_lines_and_adds_nothing(project):
    project.write(
        "bad.jsonl", '{"signature_hash": "a", "startup": {"outcome": "pass"}}\n{oops\n{"startup": {}}\n'
    )
    text = project.run("catalog", "import", "bad.jsonl", code=2).err
    assert "bad.jsonl:2:2" in text and "bad.jsonl:3" in text
    assert _outcomes(project) == {}


def test_concurrent_writers_lose_no_record(project):
    def batch(writer):
        lines = [
            json.dumps({"signature_hash": f"{writer}-{n}", "startup": {"outcome": "fail"}}) for n in range(50)
        ]
        return Path(project.write(f"{writer}.jsonl", "\n".join(lines)))

    for client in [project.start("catalog", "import", batch(writer)) for writer in range(6)]:
        client.communicate()
    assert len(_outcomes(project)) == 300
