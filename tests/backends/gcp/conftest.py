import pytest

pytest.importorskip("googleapiclient", reason="needs the gcp extra")

from tests.backends.gcp.bench import Bench
from tests.fakes.gcp import FakeGoogle


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """The test cloud, with this process and its children pointed at it."""
    cloud = FakeGoogle(tmp_path / "cloud")
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)
    yield cloud
    cloud.close()
    assert cloud.violations == []


@pytest.fixture
def bench(cloud, tmp_path):
    bench = Bench(cloud, tmp_path)
    yield bench
    bench.close()
