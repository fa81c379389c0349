"""Money and time on the local backend, at a price of a dollar a second."""

import json
import os
import pty

import pytest

import gpurun
from tests.support.project import wait_for
from tests.support.watching import archived, statuses

PAID = "backends: {local: {price_per_hour: 3600}}\n"


def _ledger(run):
    return [json.loads(line) for line in archived(run)["data/ledger.jsonl"].splitlines()]


def test_a_paid_run_asks_first_then_reserves_and_settles(project):
    project.spec(PAID + "phases: {a: {run: sleep 0.3, timeout: 20s}}\nbounds: {cost: 30}")
    refusal = project.run("apply", "spec.yaml", code=2)
    assert "--yes" in refusal.err and "$21.00" in refusal.err
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\ny\n")
    project.run("apply", "spec.yaml", stdin=terminal, code=130)
    assert project.run("status", "--json").json == []
    run = project.apply(stdin=terminal)
    reserve, settle = _ledger(run)
    assert (reserve["kind"], settle["kind"]) == ("reserve", "settle")
    assert 21 <= reserve["cost"] <= 30
    assert 0.3 <= run["ledger"]["cost"] == settle["cost"] < 15


def test_a_worst_case_past_a_bound_is_refused_before_anything_runs(project):
    project.spec(PAID + "phases: {dear: {run: 'true', timeout: 1h}}\nbounds: {cost: 5}")
    assert "dear" in project.run("apply", "spec.yaml", "--yes", code=3).err
    assert not project.home.exists()


def test_retries_draw_on_what_is_left_and_spare_later_phases(project):
    project.spec(
        PAID + "bounds: {cost: 9}\n"
        "phases:\n"
        "  flaky: {run: sleep 1; false, timeout: 3s, retries: 50, allow_failure: true}\n"
        "  last: {needs: [flaky], run: 'true', timeout: 3s}\n"
    )
    run = project.apply("--yes", code=None)
    assert 2 <= run["phases"]["flaky"]["attempts"] <= 5
    assert run["phases"]["last"]["status"] == "complete"
    assert run["ledger"]["cost"] <= 9


def test_a_resume_gets_only_what_the_run_has_left(project):
    project.spec(PAID + "phases: {a: {run: sleep 60, timeout: 2s, retries: 9}}\nbounds: {cost: 3.5}")
    run = project.apply("--yes", code=3)
    assert (run["status"], run["phases"]["a"]["attempts"]) == ("stopped", 1)
    again = project.run("resume", "latest", "--json", code=3).json
    assert "bounds.cost" in again["reason"]
    assert again["ledger"]["cost"] == run["ledger"]["cost"] <= 3.5


def test_wall_time_stops_the_run(project):
    project.spec("""
        phases: {slow: {run: 'echo x > "$GPURUN_OUT/f"; sleep 300'}, next: {needs: [slow], run: "true"}}
        bounds: {wall_time: 3s}
    """)
    run = project.apply(code=3)
    assert (run["status"], statuses(run)) == ("stopped", {"slow": "cancelled", "next": "cancelled"})
    assert "bounds.wall_time" in run["reason"]
    assert "data/phases/slow/attempt-1/out/f" in archived(run)


@pytest.mark.parametrize("command", ["head -c 3000000 /dev/zero > big", "cat /dev/zero > big", "yes"])
def test_output_is_bounded(project, command):
    project.spec(f"""
        phases: {{a: {{run: 'cd "$GPURUN_OUT"; {command}'}}}}
        bounds: {{output: 1MiB}}
    """)
    run = project.apply(code=3)
    assert run["phases"]["a"]["failure"] == "output"
    assert sum(len(data) for name, data in archived(run).items() if "attempt-1" in name) < 1.01 * 2**20


def test_sibling_reruns_cannot_both_have_the_total(project, tmp_path):
    project.spec(
        PAID + "params: {gate: /}\n"
        "phases: {a: {run: 'until [ -e ${{ params.gate }} ]; do sleep 0.02; done', timeout: 60s}}\n"
        "bounds: {cost: 70, total: {cost: 100}}\n"
    )
    parent = project.apply("--yes")
    arguments = ["rerun", parent["run_id"], "--yes", "--json", "--set", f"gate={tmp_path}/gate"]
    siblings = [project.start(*arguments) for _ in range(2)]
    loser = wait_for(lambda: next((client for client in siblings if client.poll() is not None), None))
    (tmp_path / "gate").touch()
    siblings.remove(loser)
    winner = json.loads(siblings[0].communicate()[0])
    assert loser.returncode == 3 and "bounds.total.cost" in loser.communicate()[1]
    assert winner["status"] == "complete"
    assert winner["ledger"]["total"]["cost"] == pytest.approx(
        parent["ledger"]["cost"] + winner["ledger"]["cost"]
    )
    assert gpurun.verify(winner["archive"]).ok
