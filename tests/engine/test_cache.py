from pathlib import Path

from tests.fakes.nvidia import FakeNvidia
from tests.support.watching import log_of

SPEC = """
    params: {flag: a, seed: 1, least: 0}
    sources: [code.txt]
    inputs: {data: data.bin}
    pass_env: [MODE]
    phases:
      seed: {run: 'echo ${{ params.seed }} > "$GPURUN_OUT/seed"'}
      build:
        cache: true
        hardware: {gpu: [any, none]}
        env: {FLAG: "${{ params.flag }}", SEED: "${{ phases.seed.out }}/seed"}
        run: |
          cat code.txt $SEED ${{ inputs.data }} > "$GPURUN_OUT/lib"; chmod +x "$GPURUN_OUT/lib"
          echo '{"size": 3}' > "$GPURUN_OUT/metrics.json"
        expect: [metrics.size > params.least]
      use: {run: 'test -x ${{ phases.build.out }}/lib; cat ${{ phases.build.out }}/lib'}
"""


def test_a_result_is_reused_until_something_changes_and_the_run_says_what(project, tmp_path):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    project.write("code.txt", "code\n")
    project.write("data.bin", "data\n")
    project.spec(SPEC)

    def why(*arguments, **options):
        result = project.run("apply", "spec.yaml", "--json", *arguments, **options)
        build = result.json["phases"]["build"]
        assert build["cached"] or build["cache_reason"] in result.err
        return "cached" if build["cached"] else build["cache_reason"].partition(" changed")[0]

    assert why() == "no earlier result"
    run = project.apply()
    assert (run["phases"]["build"]["cached"], run["phases"]["build"]["metrics"]) == (True, {"size": 3})
    assert log_of(run, "use") == "code\n1\ndata\n"
    assert why("--set", "flag=b") == "variable FLAG"
    assert why() == "cached"
    assert why(env={"MODE": "fast"}) == "variable MODE"
    project.env["MODE"] = "fast"
    project.write("code.txt", "new code\n")
    assert why() == "the sources"
    project.write("data.bin", "new data\n")
    assert why() == "input data"
    assert why("--set", "seed=2") == "the outputs of seed"
    cards = {**FakeNvidia(tmp_path / "cards").env, "CUDA_VISIBLE_DEVICES": "0"}
    assert why("--set", "seed=2", env=cards) == "the GPU, the driver"
    assert why("--set", "least=5", code=1) == "cached"


def test_failed_and_damaged_results_are_not_reused(project, tmp_path):
    project.spec(f"""
        phases: {{a: {{cache: true, run: 'echo right > "$GPURUN_OUT/f"; test -e {tmp_path}/ok'}}}}
    """)
    project.apply(code=1)
    (tmp_path / "ok").touch()
    first = project.apply()["phases"]["a"]
    assert not first["cached"]
    Path(first["out"], "f").write_text("wrong\n")
    second = project.apply()["phases"]["a"]
    assert "damaged" in second["cache_reason"] and Path(second["out"], "f").read_text() == "right\n"
    assert project.apply()["phases"]["a"]["cached"]


def test_the_reason_comes_from_the_nearest_result_when_two_specs_share_a_phase_name(project):
    project.write("code.txt", "code\n")
    body = "sources: [code.txt]\nphases: {build: {cache: true, run: %s}}"
    project.spec(body % "'true'")
    project.spec(body % "echo", "other.yaml")
    own = project.apply()["run_id"]
    project.apply(spec="other.yaml")
    project.write("code.txt", "new code\n")
    assert project.apply()["phases"]["build"]["cache_reason"] == f"the sources changed since run {own}"
