"""The gateway: what a login runs. It lasts as long as the connection and holds no state of note.

It probes the host, starts agents, passes calls on to them, and cleans up where none answers.
"""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import time
import traceback
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ....base import timeouts
from ....base.debug import send_debug_lines
from ....base.rpc import Handlers, Peer
from ....base.run_id import RunId
from ....base.waiting import background, first, own_tasks, write_all
from ...calls import HOST, RECORDS, RUNS, STREAMS
from ...facts import HostFacts, ProbeAttempt, ProbeRequest, ProbeTarget
from ...messages import Hello, ProbeReport
from .. import processes, sweep
from .agent_fork import AgentFork
from .agents import AgentManager
from .records import RecordReader
from .streams import StreamRelay

if TYPE_CHECKING:
    from ..probe.network import ProbeListeners

READY = b"\n@gpulaunch frames\n"
"""After this, the output is frames. Whatever came before is a start-up file's noise."""


def main(code: dict[str, bytes]) -> None:
    # Keep the pipe to ourselves, so that no stray print can damage a frame.
    incoming = os.dup(0)
    outgoing = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sweep.set_tag(None)  # The gateway must outlast a stop of the run.
    setup_tag = int(os.environ.pop("_GPULAUNCH_SETUP", 0)) or None
    os.write(outgoing, READY)
    # Only a login that probes may launch an agent, and only that has site-packages.
    agents = AgentManager(code, setup_tag, None if sys.flags.no_site else AgentFork(code))
    asyncio.run(Gateway(code, agents).serve(incoming, outgoing))


class Gateway:
    """Answers `HostCalls`. It imports what a call needs only then, since every command waits."""

    def __init__(self, code: dict[str, bytes], agents: AgentManager) -> None:
        self._code = code
        self._agents = agents
        self._listeners: ProbeListeners | None = None
        self._handlers: dict[str, Handlers] = {}
        """By feature."""
        self._can_detach = True
        self._writing = asyncio.Lock()

    async def serve(self, incoming: int, outgoing: int) -> None:
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        source = open(incoming, "rb", 0)  # noqa: SIM115
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
        # Not a pipe transport: over a socket, as sshd may give us, that would take input for EOF.
        os.set_blocking(outgoing, False)

        async def write_frame(data: bytes) -> None:
            async with self._writing:
                await write_all(outgoing, data)

        async def write(data: bytes) -> None:
            await asyncio.shield(write_frame(data))  # Half a frame would spoil all that follow.

        self._handlers["cluster"] = {
            **HOST.handlers(self),
            **RUNS.handlers(self._agents),
            **RECORDS.handlers(RecordReader(self._agents)),
            **STREAMS.handlers(StreamRelay()),
        }
        handlers: Handlers = {"gateway": self._answer, "agent": self._agents.pass_on}
        own_tasks(self._on_task_failed)
        peer = self._peer = Peer(lambda: reader.read(2**20), write, handlers)
        loop.add_signal_handler(signal.SIGTERM, peer.close)  # As from scancel.
        await first(peer.closed)
        await self._agents.close()
        if not self._can_detach:  # A batch system would kill it in the middle of its clean-up.
            await self._agents.wait_for_agent()
        os._exit(0)

    def _on_task_failed(self, error: BaseException) -> None:
        """The controller shows the end of our standard error once the connection has closed."""
        traceback.print_exception(error)
        self._peer.close()

    def _send_debug_line(self, line: str) -> None:
        self._peer.notify("log_debug_line", line=line)

    def _answer(self, feature: str, op: str, arguments: dict[str, Any]) -> Any:
        return self._feature_handlers(feature)[op](**arguments)

    def _feature_handlers(self, feature: str) -> Handlers:
        """What `handlers` in the feature's module `host.gateway` returns, once it is needed."""
        if feature not in self._handlers:
            module = import_module(f"....{feature}.host.gateway", __package__)
            self._handlers[feature] = module.handlers(self._agents)
        return self._handlers[feature]

    async def hello(self, can_detach: bool) -> Hello:
        self._can_detach = can_detach
        loop = asyncio.get_running_loop()
        send_debug_lines(lambda line: loop.call_soon_threadsafe(self._send_debug_line, line))
        # Only by sending does sshd learn that a controller left during a partition.
        background(self._peer.beat(timeouts.GATEWAY_HEARTBEAT))
        return Hello(
            machine=processes.machine(),
            time=time.time(),
            python=sys.executable,
            hostname=os.uname().nodename,
        )

    async def probe(self, run: RunId, request: ProbeRequest) -> ProbeReport:
        from ..probe import gather_facts

        source = self._code["cluster/host/probe/software.py"]
        gathering = gather_facts(request, source)
        existing = asyncio.create_task(self._agents.existing_runs(run))
        facts: HostFacts = await gathering
        return {**facts, "existing_runs": await existing}

    async def open_probe_listeners(self, choices: list[list[int]]) -> list[int | None]:
        from ..probe.network import ProbeListeners

        self._listeners = self._listeners or ProbeListeners()
        self._listeners.close()
        return await self._listeners.open(choices)

    async def try_connect(self, targets: list[ProbeTarget], stop_early: bool) -> list[ProbeAttempt]:
        from ..probe.network import try_connect

        return await try_connect(targets, stop_early)
