"""Loopback ports for servers that cannot choose their own."""

import contextlib
import os
import random
import socket

# Tests that run side by side never draw the same port.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))


def free_ports(count: int) -> list[int]:
    """Below the range of outgoing connections, one of which could otherwise take a port while the server is down."""
    ports: set[int] = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(12000 + _WORKER, 32000, _WORKERS)))
            ports.add(probe.getsockname()[1])
    return list(ports)


def free_port() -> int:
    return free_ports(1)[0]
