"""The agent: one small process per host and cluster, which imports only the standard library.

It supervises the host's processes, owns their logs, and answers on a Unix socket.
"""

from __future__ import annotations

import asyncio
import ctypes
import gc
import os
import resource
import socket
from asyncio import sslproto
from pathlib import Path

from ....base.debug import ignoring
from .. import processes, sweep
from .agent import Agent

_PR_SET_CHILD_SUBREAPER = 36


def run_agent(directory: Path, starter: socket.socket, code: dict[str, bytes]) -> None:
    """`code` has this package's files, from which it is being imported."""
    gc.freeze()
    gc.enable()
    # Orphans among our descendants become our children, so none can slip away.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    sweep.set_tag(sweep.new_tag(processes.current_run()))
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        with ignoring(OSError, ValueError):
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (hard, hard))
    # asyncio sets aside 256 KiB for each TLS connection, and the coordinator has one for each host.
    sslproto.SSLProtocol.max_size = 2**14

    async def serve() -> None:
        agent = Agent(processes.current_run(), directory, code)
        # Until here an error could reach the user. From here on, the login must be free to end.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        await agent.serve(starter)
        os._exit(0)

    asyncio.run(serve())
