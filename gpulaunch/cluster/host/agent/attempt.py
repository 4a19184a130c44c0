"""One run of a supervised process, from its launch until it and its descendants have ended."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from ....base import timeouts
from ....base.rpc import Handlers, Peer, describe_os_error
from ....base.waiting import background, first, settle
from ...calls import CHILD, PARENT
from ...facts import GpuError
from ...messages import ChildSetup, ProcessSpec
from .. import processes
from ..gpus.xid import XidHistory
from ..logs.writer import Log
from .family import Family
from .launcher import Launcher
from .spawn import Stdio

_MOST_NAMED = 4


class Attempt:
    """One operating-system process, with its descendants.

    `ended` has its exit status, or None if it never started.
    """

    def __init__(
        self,
        launcher: Launcher,
        spec: ProcessSpec,
        log: Log,
        handlers: Handlers,
        stdio: Stdio | None,
    ) -> None:
        loop = asyncio.get_running_loop()
        self.pid: int | None = None
        self.tag = 0
        self.family: Family | None = None
        """Its leader is the agent's own child: the process itself, or its command prefix."""
        self.has_exited = False
        """Whether that leader has. The attempt ends only after the rest of the family."""
        self.own_restarts = 0
        """How often it has named a new pid since it was ready, as a Nanny does for a new worker."""
        self.peer: Peer | None = None
        self.ready: asyncio.Future[Any] = loop.create_future()
        """Has the details that an entry point reports."""
        self.killed_for: str | None = None
        self.xids = XidHistory()
        self._launcher = launcher
        self._spec = spec
        self._log = log
        self._stdio = stdio or (None, log.fd, log.fd)
        self._greeted: asyncio.Future[None] = loop.create_future()
        self._cancelled: asyncio.Future[None] = loop.create_future()
        self._oom_kills = processes.oom_kills()
        self.ended = background(self._run({**PARENT.handlers(self), **handlers}))

    @property
    def is_ready(self) -> bool:
        return self.ready.done()

    def memory(self) -> int | None:
        return processes.resident_memory(self.pid) if self.pid and not self.ended.done() else None

    def descendants(self) -> list[processes.Process]:
        """All that live of what it has started, itself included."""
        return self.family.members() if self.family else []

    def describe_kills(self) -> str | None:
        """Which of its processes outlived their grace, if any did."""
        ending = self.family.ending if self.family else None
        if not (ending and ending.killed):
            return None
        names = [f"{name} (pid {pid})" for pid, name in ending.killed.items()]
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
        return f"had to kill {', '.join(names)} after a grace of {ending.grace:.0f} s"

    def gpu_error(self) -> GpuError | None:
        """The Xid event that came with its end, unless that was a success."""
        return self.xids.most_telling(time.monotonic()) if self.ended.result() else None

    def describe_end(self) -> str:
        error = self.gpu_error()
        return self._describe_exit() + (f" after {error['what']}" if error else "")

    def _describe_exit(self) -> str:
        status = self.ended.result()
        if self.killed_for:
            return self.killed_for
        if status == -signal.SIGKILL and processes.oom_kills() > self._oom_kills:
            return "was killed by SIGKILL, probably by the kernel for lack of memory"
        return processes.describe_exit(status)

    def last_lines(self) -> list[str]:
        """The end of its output; of the fork server's, if that never got as far as the fork."""
        return (self._launcher.log if self._awaits_fork else self._log).last_lines()

    @property
    def _awaits_fork(self) -> bool:
        return self._spec["start_method"] == "fork" and self.pid is None

    async def wait_until_ready(self, timeout: float) -> bool:
        """False if it has ended first, or is being killed for taking too long."""
        if not await first(self.ready, self.ended, timeout=timeout):
            reason = f"was not ready within {timeout:g} s"
            if self._awaits_fork:
                self._launcher.discard_fork_server(reason)
            self.kill(reason)
        return self.is_ready

    async def close(self, grace: float) -> None:
        """Ask it to finish within `grace`, and kill it if it does not."""
        if self.is_ready and self.peer and self._spec["entry_point"]:
            CHILD.client(self.peer).close(grace)
            await self.expect_end(grace + timeouts.PROCESS_CLOSE)
        else:
            await self.terminate(grace)
        await first(self.ended, timeout=timeouts.PROCESS_CLOSE)

    async def terminate(self, grace: float) -> None:
        """Send it and its descendants SIGTERM, and SIGKILL after `grace`."""
        # A command may run for a moment before we know that it does.
        if self.family and (self.is_ready or self._spec["ready"] == "started"):
            # Even at no grace, Python's resource tracker must get to remove the shared memory.
            await self.family.end(max(grace, timeouts.TERM))
        else:
            self.kill("was stopped before it was ready")

    async def expect_end(self, timeout: float) -> None:
        if not await first(self.ended, timeout=timeout):
            self.kill(f"did not close within {timeout:g} s and was killed")

    def kill(self, reason: str) -> None:
        """Only the process itself, so that a sanitizer around it can still print its summary."""
        if not (self.has_exited or self.ended.done()):
            self.killed_for = self.killed_for or reason
            settle(self._cancelled, None)
            with suppress(ProcessLookupError, PermissionError):
                if self.family:
                    os.kill(self.pid or self.family.leader, signal.SIGKILL)

    async def hello(self, pid: int) -> ChildSetup | None:
        if self._cancelled.done():
            return None
        if self.is_ready:
            self.own_restarts += 1
        self._note_start(pid)
        return ChildSetup(spec=self._spec, context=self._context)

    def report_ready(self, details: Any) -> None:
        settle(self.ready, details)

    def _note_start(self, pid: int) -> None:
        self.pid = pid
        self.family = self.family or Family(self.tag, pid)
        self._log.event(f"{self._spec['name']} started, pid {pid}")
        settle(self._greeted, None)
        if self._spec["ready"] == "started":
            self.report_ready(None)

    async def _run(self, handlers: Handlers) -> int | None:
        try:
            self._context = self._launcher.new_context(self._spec)
            self.tag = self._context["tag"]
            failure = await self._start(handlers)
        except OSError as error:
            failure = describe_os_error(error)
        if failure:
            self.killed_for = f"could not be started: {failure}"
        status = await self._launcher.exit_of(self.family.leader) if self.family else None
        self.has_exited = True
        if self.peer:
            self.peer.close()
        if self.family:
            self.family.note_exit_of_leader()
            await self._end_descendants(self.family, was_interrupted=status == -signal.SIGINT)
        return None if failure else status

    async def _end_descendants(self, family: Family, was_interrupted: bool) -> None:
        """They would hold on to its GPU. If they are being ended already, that grace stands."""
        if not (family.ending or self._spec["keeps_descendants"]):
            # Ctrl-C has gone to the whole group, and a SIGTERM would cut short what it began.
            await family.end(max(self._spec["grace"], timeouts.TERM), spare_group=was_interrupted)
        await family.wait_for_ending()

    async def _start(self, handlers: Handlers) -> str:
        """Returns why it could not be started, if that is known at once."""
        if self._spec["start_method"] == "fork":
            await self._fork(handlers)
            return ""
        if not self._spec["entry_point"]:
            return await self._spawn(None)
        with await self._connect(handlers) as connection:
            return await self._spawn(connection)

    async def _connect(self, handlers: Handlers) -> socket.socket:
        """Returns the child's end of a new connection."""
        ours, theirs = socket.socketpair()
        self.peer = await Peer.over_socket(ours, handlers)
        background(self.peer.beat())
        return theirs

    async def _spawn(self, connection: socket.socket | None) -> str:
        if self._cancelled.done():
            return ""
        child = self._launcher.spawn(self._spec, self._context, self._stdio, connection)
        self.family = Family(self.tag, child.pid)
        failure = await child.failure
        if not (failure or connection or self._cancelled.done()):
            self._note_start(child.pid)
        return failure

    async def _fork(self, handlers: Handlers, may_retry: bool = True) -> None:
        with await self._connect(handlers) as connection:
            if self._cancelled.done():
                return
            server = self._launcher.fork_server()
            server.fork(self._spec, connection, self._stdio)
        assert self.peer
        await server.wait_for_fork(self._greeted, self.peer.closed, self._cancelled)
        if may_retry and not (self.family or self._cancelled.done()):
            # A server that was sound until it died or froze is no failure of this process.
            await first(server.ended, timeout=timeouts.LAST_MESSAGE)
            if server.ready.done() and server.ready.result():
                await self._fork(handlers, may_retry=False)
