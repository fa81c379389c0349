"""The tests that every backend has to pass. Needs pytest.

Subclass `Conformance` under a name that pytest collects, and give it a class-scoped `harness` fixture.
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.suite", f"{__name__}.scenes", f"{__name__}.client")

from gpurun.backends.conformance.harness import Harness  # noqa: E402
from gpurun.backends.conformance.suite import Conformance  # noqa: E402

__all__ = ["Conformance", "Harness"]
