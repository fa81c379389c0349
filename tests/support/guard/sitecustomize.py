"""Refuses every connection and name look-up that would leave this machine.

The tests import this, and put its folder on PYTHONPATH for the Python processes that they start.
"""

import sys


def _is_local(host):
    if isinstance(host, bytes):
        host = host.decode()
    if not host or host == "localhost":
        return True
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_outside(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not _is_local(host):
        raise PermissionError(f"tests reach loopback only, not {host}")


sys.addaudithook(refuse_outside)
