"""The entry points of a mount's two processes."""

from __future__ import annotations

import asyncio
import ssl
import sys
from pathlib import Path
from typing import Any

from ...base import timeouts
from ...base.debug import send_debug_lines
from ...base.ports import listen
from ...base.rpc import Peer, describe_os_error
from ...base.tls import tls_context
from ...cluster.calls import PARENT
from ...cluster.messages import ChildContext
from ..messages import HOW_TO_MOUNT, Export
from . import mounting
from .channel import Lost
from .client import Client
from .server import Server


async def run_server(spec: dict[str, Any], context: ChildContext, agent: Peer) -> None:
    """Reports its port and name. When it is closed, it waits up to the grace for its clients."""
    send_debug_lines(print)
    listener = listen(spec["ip"], spec["ports"])
    tls = tls_context(Path(context["directory"]), ssl.PROTOCOL_TLS_SERVER)
    # A client must have given up before its locks go to others.
    patience = _patience(context) + timeouts.AGENT_SILENCE
    server = Server(spec["directory"], listener, tls, patience, spec["project"])
    agent.handlers["close"] = server.close
    PARENT.client(agent).report_ready({"port": listener.getsockname()[1], "name": server.export})
    await asyncio.to_thread(server.run)


async def run_client(spec: dict[str, Any], context: ChildContext, agent: Peer) -> None:
    """Reports nothing once it has mounted, or else what is in the way and what to try."""
    send_debug_lines(print)
    export: Export = spec["export"]
    tls = tls_context(Path(context["directory"]), ssl.PROTOCOL_TLS_CLIENT)
    closed = asyncio.Event()
    agent.handlers["close"] = lambda grace: closed.set()

    async def refuse(what: str, fix: str) -> None:
        PARENT.client(agent).report_ready([what, fix])
        await closed.wait()

    try:
        address = export["ip"], export["port"]
        client = Client(address, export["name"], tls, _patience(context), spec["project"])
    except (OSError, Lost) as error:
        what = f"cannot reach {export['host']} at port {export['port']}: {error}"
        return await refuse(what, "behind a firewall, give --worker-port some ports to spare")
    try:
        mounting.clear(spec["point"])
        device = mounting.mount(spec["point"], spec["source"])
    except OSError as error:
        return await refuse(f"cannot mount: {describe_os_error(error)}", HOW_TO_MOUNT)
    agent.handlers["close"] = lambda grace: client.close()
    PARENT.client(agent).report_ready(None)
    try:
        await asyncio.to_thread(client.run, device)
    except Lost as error:
        print(error, file=sys.stderr)
    return None


def _patience(context: ChildContext) -> float:
    """As long as an agent waits for the master, which first has to notice the silence."""
    return context["silence_timeout"] + timeouts.AGENT_SILENCE
