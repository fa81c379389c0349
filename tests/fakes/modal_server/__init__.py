"""A loopback stand-in for Modal that the unmodified SDK talks to, and that really runs the commands.

Where Modal's documentation leaves a behaviour open, the server takes the reading that is hardest on
a client. `python -m tests.fakes.modal_server COMMAND…` runs a command against a fresh one.
"""

from tests.fakes.modal_server.server import FakeModal

__all__ = ["FakeModal"]
