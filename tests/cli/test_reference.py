import runpy

from tests.support.project import REPOSITORY


def test_the_command_reference_is_fresh():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "cli_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/cli_reference.py"
