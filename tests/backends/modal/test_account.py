import socket
import subprocess
import sys
import types

import pytest

from gpurun.core.errors import UnavailableError


def verdicts(backend):
    return [(finding.subject, finding.ok) for finding in backend.doctor()]


def test_doctor_creates_nothing_and_preflight_does(bench, server):
    backend = bench.another(app=bench.owner, volume=bench.owner, environment="staging")
    assert verdicts(backend) == [("SDK", True), ("account", True), ("app", True), ("volume", True)]
    assert "will be created" in backend.doctor()[-1].detail
    backend.preflight()
    assert ("staging", bench.owner) in server.volumes.by_name
    assert "exists" in backend.doctor()[-1].detail


def test_the_options_choose_where_a_job_runs(bench, server):
    bench.backend = bench.another(app="lab", volume="results", environment="staging", region="eu")
    assert bench.run("echo there") == "there\n"
    (sandbox,) = server.sandboxes.all.values()
    assert server.apps[sandbox.app_id] == ("staging", "lab")
    assert sandbox.definition.volume_mounts[0].volume_id == server.volumes.by_name["staging", "results"].id
    assert sandbox.definition.scheduler_placement.regions == ["eu"]


@pytest.mark.parametrize(
    ("options", "subject", "words"),
    [
        ({"environment": "stagign"}, "account", "(?s)no environment 'stagign'.*modal environment list"),
        ({"volume": "old"}, "volume", "(?s)has version v1.*`volume` option"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_spent(bench, server, options, subject, words):
    server.volumes.create("old", version=1)
    with pytest.raises(UnavailableError, match=words):
        bench.another(**options).preflight()
    assert verdicts(bench.another(**options))[-1] == (subject, False)


@pytest.mark.parametrize(("version", "words"), [(None, "is not installed"), ("1.2.0", "version 1.2.0")])
def test_a_missing_or_old_sdk_is_named_with_its_remedy(bench, monkeypatch, version, words):
    monkeypatch.setitem(sys.modules, "modal", version and types.SimpleNamespace(__version__=version))
    for call in (bench.backend.preflight, bench.backend.list):
        with pytest.raises(UnavailableError, match=f"(?s){words}.*pip install modal==1.7.1"):
            call()
    assert verdicts(bench.backend) == [("SDK", False)]


def last_finding(greeting=20):
    """From another process, since the SDK reads credentials once."""
    code = f"""if True:
        from gpurun.backends.base import Settings
        from gpurun.backends.modal import ModalBackend, account
        account.GREETING = {greeting}
        print(ModalBackend(Settings("modal")).doctor()[-1])
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert "subject='account', ok=False" in result.stdout
    return result.stdout


def test_no_credentials(server, monkeypatch):
    monkeypatch.delenv("MODAL_TOKEN_ID")
    monkeypatch.delenv("MODAL_TOKEN_SECRET")
    finding = last_finding()
    assert "no credentials" in finding and "modal token new" in finding


def test_wrong_credentials(server, monkeypatch):
    monkeypatch.setenv("MODAL_TOKEN_SECRET", "as-revoked")
    finding = last_finding()
    assert "Token validation failed" in finding and "modal token new" in finding


def test_a_service_that_cannot_be_reached(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MODAL_SERVER_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "could not reach Modal" in last_finding(greeting=0.3)
