import os
import threading
from pathlib import Path

import pytest

from gpurun.backends.base import Blob, Cargo, Settings
from gpurun.backends.ssh import SshBackend
from gpurun.core.digests import digest_bytes
from gpurun.core.errors import EvidenceError
from tests.backends.servers import Sshd, free_port, started
from tests.support.project import wait_for

HELLO = "phases: {hello: {run: 'echo $SSH_CONNECTION'}}"


def test_a_run_takes_one_connection_and_a_root_of_any_name(project, configure):
    with started(Sshd) as sshd:
        configure("ssh", **sshd.options, root="it's a $(root) *")
        project.spec("bounds: {parallel: 4}\nphases: {cell: {matrix: {n: [1, 2, 3, 4]}, run: pwd}}")
        run = project.apply("--backend", "ssh")
        assert sshd.logins == 1
        for phase in run["phases"].values():
            assert Path(phase["log"]).read_text().startswith(f"{sshd.folder}/home/it's a $(root) */")


def test_dropped_connections_lose_nothing(project, configure, sshd, tmp_path):
    configure("ssh", **sshd.options)
    project.spec(f"""
        phases:
          count:
            run: |
              n=0; until [ -e {tmp_path}/enough ]; do echo $((n += 1)); sleep 0.01; done
              head -c 30000000 /dev/urandom >$GPURUN_OUT/large
    """)
    client = project.start("apply", "spec.yaml", "--backend", "ssh")
    lines = 0
    for _ in range(3):
        logs = wait_for(lambda: list(project.home.glob("runs/*/phases/count/attempt-1/log.txt")))
        wait_for(lambda seen=lines, log=logs[0]: log.read_text().count("\n") > seen)
        lines = logs[0].read_text().count("\n")
        wait_for(sshd.drop_connections)
    (tmp_path / "enough").touch()
    wait_for(lambda: client.poll() is not None or list(logs[0].parent.glob("out/.partial*")))
    sshd.drop_connections()
    _, said = client.communicate()
    assert client.returncode == 0, said

    count = project.run("status", "latest", "--json").json["phases"]["count"]
    numbers = list(map(int, Path(count["log"]).read_text().split()))
    assert numbers == list(range(1, len(numbers) + 1))
    assert (count["attempts"], Path(count["out"], "large").stat().st_size) == (1, 30000000)


class TestRefusals:
    def refused(self, project, code=4):
        project.spec(HELLO)
        said = project.run("apply", "spec.yaml", "--backend", "ssh", code=code).err
        assert not (project.home / "runs").exists()
        return said

    def test_no_host(self, project):
        assert "backends.ssh.host" in self.refused(project, code=2)
        project.run("plan", "spec.yaml", "--backend", "ssh")

    def test_a_host_that_looks_like_an_option(self, project, configure):
        configure("ssh", host="-V")
        assert "host" in self.refused(project, code=2)

    def test_an_unreachable_host(self, project, configure, sshd):
        configure("ssh", **sshd.options, port=free_port())
        said = self.refused(project)
        assert "cannot reach box" in said and "Connection refused" in said and "Check that `ssh" in said

    @pytest.mark.parametrize(("key", "cause"), [(None, "is not known"), ("stranger", "not the one")])
    def test_host_keys_are_checked_even_if_the_config_does_not(self, key, cause, project, configure, sshd):
        known = project.write(
            "known", f"[127.0.0.1]:{sshd.port} {(sshd.folder / 'stranger.pub').read_text()}"
        )
        first = {"UserKnownHostsFile": known if key else "/dev/null", "StrictHostKeyChecking": "no"}
        configure("ssh", host="box", ssh_config=sshd.write_config(project.root / "ssh", **first))
        assert cause in self.refused(project)

    def test_a_key_that_is_not_accepted(self, project, configure, sshd):
        config = sshd.write_config(project.root / "ssh", IdentityFile=sshd.folder / "stranger")
        configure("ssh", host="box", ssh_config=config)
        assert "refused the login" in self.refused(project)

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"python": "no-such-python"}, "no-such-python on box does not run"),
            ({"root": "/dev/null/jobs"}, "cannot write in /dev/null"),
            ({"ssh_config": "/no/such/file"}, "/no/such/file"),
        ],
    )
    def test_bad_options(self, options, cause, project, configure, sshd):
        configure("ssh", **sshd.options | options)
        assert cause in self.refused(project)


class TestFiles:
    @pytest.fixture
    def backend(self, sshd):
        return SshBackend(Settings("ssh", sshd.options, os.urandom(4).hex()))

    def test_an_input_that_changed_is_not_stored(self, backend, tmp_path):
        (tmp_path / "data").write_bytes(b"changed")
        cargo = Cargo({digest_bytes(b"planned"): Blob(tmp_path / "data", 7, foreign=True)}, tmp_path)
        with pytest.raises(EvidenceError, match="has changed"):
            backend.stage(None, cargo)
        wait_for(lambda: not os.listdir(f"{backend.root}/blobs"))

    def test_more_readers_than_sshd_allows_sessions(self, backend, sshd):
        folder = Path(backend.root, "jobs", "job")
        folder.mkdir(parents=True)
        (folder / "file").write_bytes(data := os.urandom(300_000))
        logins, read = sshd.logins, {}
        threads = [
            threading.Thread(target=lambda n=n: read.update({n: b"".join(backend.read("job", "file", n))}))
            for n in range(24)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert read == {n: data[n:] for n in range(24)}
        assert sshd.logins == logins

    def test_reading_stays_inside_the_job(self, backend):
        with pytest.raises(FileNotFoundError):
            list(backend.read("job", "missing"))
        with pytest.raises(EvidenceError):
            list(backend.read("job", "../../blobs"))
