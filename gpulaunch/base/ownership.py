"""Whose process is at the other end of a TCP connection within this machine.

Every account can connect to a port on loopback. The kernel knows which one has, so such a port can
be its owner's alone, with no password for a browser or any other program to be given.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from .tcp_table import Endpoint, plain_endpoint, sockets_at


def is_own_connection(peer: Endpoint, ours: Endpoint) -> bool:
    """Whether a process of this account holds the connection's other end."""
    peer = plain_endpoint(*peer[:2])
    ours = plain_endpoint(*ours[:2])
    if sys.platform == "linux":
        # Root can read everything anyway, and WSL passes a browser's connections on as root.
        theirs = (each for each in sockets_at([peer[1]]) if each.inode)  # A closed one is root's.
        owners = {each.uid for each in theirs if (each.local, each.remote) == (peer, ours)}
        return not owners.isdisjoint([os.geteuid(), 0])
    return is_held_by_own_process(peer, ours)


def is_held_by_own_process(local: Endpoint, remote: Endpoint) -> bool:
    """The slower way, for a controller without /proc."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):  # It has ended, or is another account's.
            if process.uids().effective != os.geteuid():
                continue
            for each in process.net_connections("tcp"):
                if [plain_endpoint(*end) for end in (each.laddr, each.raddr) if end] == [
                    local,
                    remote,
                ]:
                    return True
    return False
