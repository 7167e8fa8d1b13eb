"""Loopback ports for servers that cannot choose their own."""

import contextlib
import random
import socket


def free_ports(count: int) -> list[int]:
    """Below the range of outgoing connections, one of which could otherwise take a port while the server is down."""
    ports: set[int] = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(12000, 32000)))
            ports.add(probe.getsockname()[1])
    return list(ports)


def free_port() -> int:
    return free_ports(1)[0]
