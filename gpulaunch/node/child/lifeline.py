"""No process stays behind on a GPU once its agent is dead or frozen."""

from __future__ import annotations

import os
import select
import signal
import socket
import threading
import time
from typing import NoReturn

from .. import processes
from ..rpc import HEARTBEAT, Peer


def abandon_host() -> NoReturn:
    """End all of this run here, and then ourselves. Whichever child notices first does it."""
    name, run_id, _ = os.environ[processes.MARKER].split("/")
    processes.sweep(processes.Run(name, run_id), patience=0)
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError


def hold(agent: Peer, connection: socket.socket, patience: float) -> None:
    """Watch from a thread: the event loop may be stuck writing to the frozen agent's pipe."""
    waiting = select.poll()
    waiting.register(connection, select.POLLIN | select.POLLRDHUP)

    def watch() -> None:
        quiet, heard = 0.0, agent.heard
        while quiet < patience + HEARTBEAT:
            time.sleep(1)
            events = sum(event for _, event in waiting.poll(0))
            if events & ~select.POLLIN or agent.closed.done():
                break
            # Unread heartbeats mean that we are busy, not that the agent is.
            quiet, heard = (0 if events or heard != agent.heard else quiet + 1), agent.heard
        abandon_host()

    threading.Thread(target=watch, name="gpulaunch-lifeline", daemon=True).start()
