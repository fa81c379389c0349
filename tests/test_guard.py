"""The socket guard, shown the events that a connection would raise. No connection is tried."""

import subprocess
import sys

import pytest


def test_addresses_beyond_loopback_are_refused_here_and_in_children():
    sys.audit("socket.connect", None, ("127.0.0.1", 1))
    with pytest.raises(PermissionError):
        sys.audit("socket.connect", None, ("192.0.2.1", 1))
    code = "import sys; sys.audit('socket.getaddrinfo', 'host.invalid', 1, 0, 0, 0)"
    assert (
        "loopback only" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
