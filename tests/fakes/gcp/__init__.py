"""A Google Cloud on loopback, for the real client and the real start-up scripts."""

from tests.fakes.gcp.cloud import FakeGoogle

__all__ = ["FakeGoogle"]
