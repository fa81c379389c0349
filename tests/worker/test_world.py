"""What a phase sees, and what it cannot see or harm."""

import json
import os
import sys
import zipfile
from pathlib import Path

from tests.support.watching import archived, log_of, receipts_of, statuses


def test_a_phase_sees_nothing_that_another_left(project):
    project.write("src/kept.txt", "original\n")
    project.write("tool.sh", "#!/bin/sh\necho tool\n").chmod(0o755)
    project.spec("""
        phases:
          make: {run: 'echo good > "$GPURUN_OUT/f"'}
          vandal:
            run: |
              echo 0riginal > src/kept.txt; rm tool.sh; mkdir -p junk/deep; chmod 0 junk
              echo evil > ${{ phases.make.out }}/f
          look:
            needs: [vandal]
            run: ls; cat src/kept.txt ${{ phases.make.out }}/f; ./tool.sh
    """)
    run = project.apply()
    assert log_of(run, "look").split() == ["src", "tool.sh", "original", "good", "tool"]
    assert (project.root / "src/kept.txt").read_text() == "original\n"


def test_the_environment_is_a_short_list(project):
    project.spec("""
        env: {SHARED: on, MINE: spec}
        pass_env: [WANTED, UNSET]
        phases:
          a:
            hardware: {cpu: 1}
            env: {MINE: 010}
            run: [python, -c, "import json, os, sys; print(json.dumps([sys.executable, dict(os.environ)]))"]
    """)
    python, env = json.loads(log_of(project.apply(env={"WANTED": "a b", "AWS_KEY": "x"}), "a"))
    assert python == sys.executable
    assert (env["SHARED"], env["MINE"], env["WANTED"], env["OMP_NUM_THREADS"]) == ("on", "010", "a b", "1")
    assert env["CUDA_VISIBLE_DEVICES"] == ""
    assert not {"AWS_KEY", "UNSET", "GPURUN_SECRETS", "GPURUN_HOME", "PYTHONPATH"} & env.keys()


def test_inputs_are_read_only_and_stay_out_of_the_archive(project):
    project.write("data/part/a.csv", "unique-input-bytes\n")
    project.write("one.bin", "single\n")
    project.spec("""
        sources: []
        inputs: {table: data, single: one.bin, absent: null}
        phases:
          write: {run: 'echo x >> ${{ inputs.table }}/part/a.csv', allow_failure: true}
          read:
            needs: [write]
            when: inputs.absent == null
            run: cat ${{ inputs.table }}/part/a.csv ${{ inputs.single }} | wc -c
    """)
    run = project.apply()
    assert statuses(run) == {"write": "failed", "read": "complete"}
    assert log_of(run, "read").strip() == "26"
    assert (project.root / "data/part/a.csv").read_text() == "unique-input-bytes\n"
    assert not any(b"unique-input-bytes" in data for data in archived(run).values())


def test_secrets_are_masked_and_withheld(project):
    token = "tok-3141592653"
    project.spec("""
        phases:
          leak:
            secrets: [TOKEN]
            run: |
              echo "whole $TOKEN"; printf %s "${TOKEN:0:6}"; sleep 0.2; echo "${TOKEN:6}"
              echo "key=$TOKEN" > "$GPURUN_OUT/config"; echo fine > "$GPURUN_OUT/result"
              echo "{\\"url\\": \\"x/$TOKEN\\"}" > "$GPURUN_OUT/metrics.json"
              touch "$GPURUN_OUT/named-$TOKEN"
              exit 1
          other: {run: 'echo "[${TOKEN:-}]"'}
    """)
    assert "TOKEN" in project.run("apply", "spec.yaml", code=2).err
    result = project.run("apply", "spec.yaml", "--json", env={"TOKEN": token}, code=1)
    run, files = result.json, archived(result.json)
    assert log_of(run, "leak") == "whole ***\n***\n"
    assert log_of(run, "other") == "[]\n"
    assert receipts_of(run, "leak")[0]["withheld"] == ["config", "metrics.json"]
    assert "data/phases/leak/attempt-1/out/result" in files
    assert token not in result.text
    assert not any(token in name or token.encode() in data for name, data in files.items())
    holders = {
        path.name
        for path in project.home.rglob("*")
        if path.is_file() and token.encode() in path.read_bytes()
    }
    assert holders == {"config", "metrics.json"}


def test_a_secret_that_reaches_another_job_in_a_file_is_masked_there(project):
    project.spec("""
        phases:
          login: {secrets: [TOKEN], run: 'echo $TOKEN > "$GPURUN_OUT/netrc"'}
          use: {run: 'cat ${{ phases.login.out }}/netrc; echo "[${TOKEN:-}]"', hardware: {cpu: 1}}
    """)
    assert log_of(project.apply(env={"TOKEN": "tok-2718281828"}), "use") == "***\n[]\n"


def test_links_and_odd_files_among_the_outputs(project):
    project.spec("""
        phases:
          a:
            run: |
              cd "$GPURUN_OUT"; echo lib > libx.so.1; ln -s libx.so.1 libx.so
              ln -s /etc/hostname out; mkfifo pipe
              echo odd > $'50%\\n\\xff'
          b: {run: 'cd ${{ phases.a.out }}; cat libx.so 50*; ls | grep -c .', hardware: {cpu: 1}}
    """)
    run = project.apply()
    assert log_of(run, "b").startswith("lib\nodd\n")
    assert receipts_of(run, "a")[0]["ignored"].keys() == {"out", "pipe"}


def _wheel(folder, version):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"tinylib-{version}-py3-none-any.whl", "w") as wheel:
        info = f"tinylib-{version}.dist-info"
        wheel.writestr("tinylib.py", f"VERSION = {version!r}\n")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tinylib\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def _machine(run):
    return json.loads(next(Path(run["dir"]).glob("jobs/*/machine.json")).read_text())


def test_pip_is_met_by_the_host_when_it_can_be(project):
    project.spec("""
        images: {default: {base: "ubuntu:24.04", apt: [gcc], pip: ["click>=8", "colorama; os_name == 'nt'"]}}
        phases: {a: {run: python -c 'import click'}}
    """)
    result = project.run("apply", "spec.yaml", "--json")
    machine = _machine(result.json)
    assert (machine["environment"], machine["required"], machine["skipped"]) == (
        "host",
        ["click"],
        ["base", "apt"],
    )
    assert "base, apt" in result.err


def test_pip_otherwise_gets_a_cached_environment_that_a_rerun_pins(project, tmp_path):
    _wheel(tmp_path / "wheels", "1.0")
    project.env.update(
        PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path / "wheels"), GPURUN_CACHE=str(tmp_path / "cache")
    )
    project.spec("""
        images: {default: {pip: [tinylib]}}
        phases: {a: {run: python -c 'import tinylib; print(tinylib.VERSION)'}}
    """)
    first = project.run("apply", "spec.yaml", "--json")
    assert "installing tinylib" in first.err
    assert (_machine(first.json)["environment"], _machine(first.json)["packages"]["tinylib"]) == (
        "venv",
        "1.0",
    )
    assert "installing" not in project.run("apply", "spec.yaml").text
    _wheel(tmp_path / "wheels", "2.0")
    elsewhere = {"GPURUN_CACHE": str(tmp_path / "other-cache")}
    assert log_of(project.run("rerun", "latest", "--json", env=elsewhere).json, "a") == "1.0\n"


def test_what_a_machine_lacks_is_named(project):
    project.spec("""
        phases:
          compile: {image: {requires: [no-such-compiler]}, run: "true"}
          after: {needs: [compile], run: "true"}
    """)
    result = project.run("apply", "spec.yaml", "--json", code=4)
    assert "no-such-compiler" in result.err and "Install it" in result.err
    assert statuses(result.json) == {"compile": "cancelled", "after": "skipped"}
    assert os.path.exists(result.json["archive"])
    project.spec("phases: {a: {image: {pip: [no-such-package]}, run: 'true'}}")
    assert "no-such-package" in project.run("apply", "spec.yaml", env={"PIP_NO_INDEX": "1"}, code=4).text
