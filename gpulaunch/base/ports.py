"""Listening on one of the ports that a firewall leaves open."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from functools import partial

from .debug import ignoring


def listen(ip: str, ports: Iterable[int]) -> socket.socket:
    """On the first of these ports that is free, or else on any. No `ip` means all addresses."""
    is_dual = not ip and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in ip else socket.AF_INET
    create = partial(socket.create_server, family=family, backlog=4096, dualstack_ipv6=is_dual)
    for port in ports:
        with ignoring(OSError):
            return create((ip, port))
    return create((ip, 0))
