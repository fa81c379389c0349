import pytest

from gpurun.backends.conformance import Conformance, Harness


class TestBackground(Conformance):
    label = "example"

    @pytest.fixture(scope="class")
    @classmethod
    def harness(cls, tmp_path_factory):
        root = tmp_path_factory.mktemp("root")
        return Harness("background", options={"root": str(root), "nice": 1}, folders=[root])
