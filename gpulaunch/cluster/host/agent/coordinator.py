"""How agents keep in touch while no controller is connected.

The master's agent is the coordinator, and every other agent keeps a connection to it. They tell
each other when to stop, and workloads add calls of their own. The
connection is mutual TLS, whatever protocol a workload uses.
"""

from __future__ import annotations

import asyncio
import errno
import ssl
from pathlib import Path
from typing import NamedTuple, Protocol

from ....base import timeouts
from ....base.debug import ignoring
from ....base.rpc import Handlers, Peer, RemoteError
from ....base.tls import tls_context
from ....base.waiting import background, first
from ...calls import COORDINATOR, STOP
from ...messages import Assignment
from .. import processes

_RETRY_INTERVAL = 0.5
_PATIENT_RETRY_INTERVAL = 2


class Stop(NamedTuple):
    """Why and how an agent stops: the arguments of `begin_stop`."""

    reason: str
    grace: float
    failed: bool
    overrides_grace: bool


class LinkListener(Protocol):
    """The agent, as far as news from other agents concerns it."""

    def begin_stop(
        self, reason: str, grace: float = 0, failed: bool = False, overrides_grace: bool = False
    ) -> None: ...
    def on_member_joined(self, member: Member) -> None: ...
    def on_link_changed(self) -> None: ...
    def goes_on_without_master(self, reason: str) -> bool:
        """Asked again and again once the master counts as gone. If not, the agent is stopped."""


class Member:
    """Another host's agent, as the coordinator sees it. It answers `CoordinatorCalls`."""

    def __init__(self, coordinator: Coordinator, peer: Peer) -> None:
        self.peer = peer
        self.host = self.machine = ""
        self.processes: list[str] = []
        self.left: asyncio.Future[bool] = asyncio.Future()
        """Whether its connection was closed, or else fell silent."""
        self._coordinator = coordinator

    async def join(self, host: str, machine: str, workers: list[str]) -> dict[str, str]:
        self.host = host
        self.machine = machine
        self.processes = workers
        return self._coordinator.admit(self)


class Coordinator:
    """The master's end of all connections."""

    is_connected = True

    def __init__(self, agent: LinkListener, assignment: Assignment) -> None:
        self.members: list[Member] = []
        self._agent = agent
        self._assignment = assignment
        self._stop: Stop | None = None

    @property
    def hosts(self) -> dict[str, str]:
        """The labels of those in touch, by machine."""
        others = {member.machine: member.host for member in self.members}
        return {processes.machine(): self._assignment["host"], **others}

    async def open(self, directory: Path, handlers: Handlers, names: list[str]) -> int:
        """Listen, and return the port."""
        context = tls_context(directory, ssl.PROTOCOL_TLS_SERVER)
        assignment = self._assignment
        address = assignment["coordinator_address"]
        port = assignment["coordinator_port"]
        while True:
            try:
                self._server = await asyncio.start_server(
                    self._serve_member, address, port, ssl=context, backlog=4096
                )
                return int(self._server.sockets[0].getsockname()[1])
            except OSError as error:
                flexible = port and assignment["coordinator_port_is_flexible"]
                if not (flexible and error.errno == errno.EADDRINUSE):
                    raise
                port = 0

    def admit(self, member: Member) -> dict[str, str]:
        self.members.append(member)
        if self._stop:
            STOP.client(member.peer).begin_stop(*self._stop)
        else:
            self._agent.on_member_joined(member)
        return {processes.machine(): self._assignment["host"]}

    def spread_stop(self, stop: Stop) -> None:
        self._stop = stop
        for member in self.members:
            STOP.client(member.peer).begin_stop(*self._stop)

    async def close(self) -> None:
        """Wait until the other hosts have closed their processes, or have fallen silent."""
        while self.members:
            await first(self.members[0].left)

    async def _serve_member(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        peer = Peer.over_streams(reader, writer, STOP.handlers(self._agent))
        member = Member(self, peer)
        peer.handlers |= COORDINATOR.handlers(member)
        await first(peer.closed, peer.beat(), peer.silence(timeouts.AGENT_SILENCE))
        member.left.set_result(peer.closed.done())
        peer.close()
        if member in self.members:
            self.members.remove(member)


class Uplink:
    """Another host's connection to the coordinator, which it makes again after an outage."""

    def __init__(self, agent: LinkListener, assignment: Assignment) -> None:
        self.hosts = {processes.machine(): assignment["host"]}
        self.is_connected = False
        self._agent = agent
        self._assignment = assignment
        self.peer: Peer | None = None
        self._stale: list[Peer] = []
        self._task: asyncio.Task[None] | None = None

    async def open(self, directory: Path, handlers: Handlers, names: list[str]) -> int:
        """Join with these processes' names, and return the coordinator's port."""
        self._context = tls_context(directory, ssl.PROTOCOL_TLS_CLIENT)
        self._handlers = {**STOP.handlers(self._agent), **handlers}
        self._names = names
        assignment = self._assignment
        address = assignment["coordinator_address"]
        port = assignment["coordinator_port"]
        try:
            # The port has been tried, so silence means a master that all hosts call at once.
            peer = await asyncio.wait_for(self._join(), assignment["start_timeout"] / 2)
        except (OSError, asyncio.TimeoutError) as error:
            raise RemoteError(
                f"cannot reach the master at {address} port {port}: {str(error) or 'no answer'}",
                "raise --start-timeout if it is busy, or name an open port with --agent-port",
            ) from None
        self._task = background(self._stay_connected(peer))
        return port

    def spread_stop(self, stop: Stop) -> None:
        if self.peer:
            STOP.client(self.peer).begin_stop(*stop)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self.peer:
            self.peer.close()

    async def _join(self) -> Peer:
        assignment = self._assignment
        streams = await asyncio.open_connection(
            assignment["coordinator_address"], assignment["coordinator_port"], ssl=self._context
        )
        # The old connection stays until the join, since its calls may still be answered.
        self._stale += filter(None, [self.peer])
        peer = self.peer = Peer.over_streams(*streams, self._handlers)
        coordinator = COORDINATOR.client(peer)
        self.hosts |= await coordinator.join(assignment["host"], processes.machine(), self._names)
        self.is_connected = True
        while self._stale:
            self._stale.pop().close()
        return peer

    async def _stay_connected(self, peer: Peer | None) -> None:
        while peer:
            await first(peer.closed, peer.beat(), peer.silence(timeouts.AGENT_SILENCE))
            self.is_connected = False
            self._agent.on_link_changed()
            if peer := await self._rejoin(was_closed=peer.closed.done()):
                self._agent.on_link_changed()

    async def _rejoin(self, was_closed: bool) -> Peer | None:
        deadline = timeouts.Deadline(self._assignment["silence_timeout"])
        reason = ""
        while not reason or self._agent.goes_on_without_master(reason):
            if reason:
                await asyncio.sleep(_PATIENT_RETRY_INTERVAL)
            with ignoring(OSError, asyncio.TimeoutError):
                try:
                    return await asyncio.wait_for(self._join(), timeouts.AGENT_SILENCE)
                except (ConnectionRefusedError, ssl.SSLCertVerificationError) as error:
                    # After silence, a refusal may be a firewall's. After a goodbye it is final,
                    # and so is another cluster in the master's place.
                    if was_closed or isinstance(error, ssl.SSLError):
                        reason = "the master's agent is gone"
            if not (reason or deadline.remaining):
                reason = f"the master was out of reach for {deadline.seconds:g} s"
            elif not reason:
                await asyncio.sleep(_RETRY_INTERVAL)
        self._agent.begin_stop(reason, failed=True)
        return None


CoordinatorLink = Coordinator | Uplink
