"""The connection to one host's gateway. Whatever goes wrong on it becomes that host's problem."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from gpulaunch.base import timeouts
from gpulaunch.base.interface import Interface
from gpulaunch.base.rpc import Peer, RemoteError
from gpulaunch.base.run_id import RunId
from gpulaunch.base.timeouts import Deadline
from gpulaunch.base.waiting import first
from gpulaunch.cluster.calls import AGENT, GATEWAY, AgentCalls, GatewayCalls
from gpulaunch.errors import HostError, LoginError, host_problem
from gpulaunch.hostfile import Host
from gpulaunch.transport import Connector, Pipe

from .bootstrap import Bootstrap
from .lookup import PythonLookup

T = TypeVar("T")
logger = logging.getLogger(__name__)

_CLOCK_TOLERANCE = 0.5
_FEEDING = "feed"
"""How the names of calls begin that carry a stream's input. They are too many to log."""


class HostConnection:
    """One login to a host, with a gateway at its far end. Its calls raise HostError."""

    def __init__(self, label: str, pipe: Pipe) -> None:
        self.label = label
        self.machine = self.hostname = self.agent_python = ""
        self.clock_offset = 0.0
        """How far the host's clock is ahead of ours."""
        self.login_seconds = 0.0
        """How long it took until the shell ran our first command, not counting prompts."""
        self._pipe = pipe
        self._peer = Peer(pipe.read, pipe.write, {"log_debug_line": self._log_debug_line})

    @classmethod
    async def open(
        cls,
        connector: Connector,
        label: str,
        host: Host,
        lookup: PythonLookup,
        deadline: Deadline,
        shell_timeout: float | None = None,
        setup_tag: int | None = None,
    ) -> HostConnection:
        """Log in and start a gateway. With a `shell_timeout`, the deadline begins anew for that."""
        try:
            pipe = await connector.open(host, deadline)
        except LoginError as error:
            raise LoginError(*(each.on(label) for each in error.problems)) from None
        login_seconds = deadline.seconds - deadline.remaining
        if shell_timeout:
            deadline.restart(shell_timeout)
        bootstrap = Bootstrap(label, pipe, lookup, setup_tag)

        async def start_gateway() -> HostConnection:
            await bootstrap.run(deadline)
            connection = cls(label, pipe)
            connection.login_seconds = login_seconds + bootstrap.shell_seconds
            await connection._greet(connector.login.can_detach)
            return connection

        try:
            with connector.slow_hosts.counting(), _logged(label, "start the gateway"):
                return await deadline.limit(start_gateway())
        except TimeoutError:
            error_to_raise = await bootstrap.failure(deadline.seconds)
            await first(pipe.close(), timeout=timeouts.HANG_UP)
            raise error_to_raise from None
        except BaseException:
            await pipe.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self._peer.closed.done()

    def client(
        self, calls: Interface[T], timeout: float | None = timeouts.CALL, run: RunId | None = None
    ) -> T:
        """A client for these calls to the gateway or, given a run, to that run's agent.

        Each call has the time limit. Streams have none.
        """
        return calls.client(_HostChannel(self, timeout, run, calls.feature))

    def gateway(self, timeout: float | None = timeouts.CALL) -> GatewayCalls:
        """A client for the core's calls to the gateway."""
        return self.client(GATEWAY, timeout)

    def agent(self, run: RunId, timeout: float | None = timeouts.CALL) -> AgentCalls:
        """A client for the core's calls to that run's agent."""
        return self.client(AGENT, timeout, run)

    async def call_with_heartbeat(self, call: Awaitable[T]) -> T:
        """Await a call that may rightly take long, but fail soon if the host falls silent."""
        task = asyncio.ensure_future(call)
        try:
            await first(task, self._peer.silence(timeouts.GATEWAY_SILENCE))
            if not task.done():
                what = (
                    f"has been silent for {timeouts.GATEWAY_SILENCE:.0f} s: it is cut off or down"
                )
                raise LoginError(host_problem(self.label, what, "again once it can be reached"))
            return task.result()
        finally:
            task.cancel()

    def no_answer(self, seconds: float) -> LoginError:
        what = f"gave no answer within {seconds:.0f} s"
        return LoginError(host_problem(self.label, what, "see whether it is overloaded"))

    async def close(self) -> None:
        self._peer.close()
        await self._pipe.close()

    async def _greet(self, can_detach: bool) -> None:
        asked = time.time()
        hello = await self.gateway(None).hello(can_detach)
        answered = time.time()
        self.machine = hello["machine"]
        self.agent_python = hello["python"]
        self.hostname = hello["hostname"]
        if not asked - _CLOCK_TOLERANCE < hello["time"] < answered + _CLOCK_TOLERANCE:
            self.clock_offset = hello["time"] - (asked + answered) / 2

    def _log_debug_line(self, line: str) -> None:
        logger.debug("%s: %s", self.label, line)

    async def _translate(self, error: RemoteError | OSError) -> HostError:
        if isinstance(error, RemoteError):
            return HostError(host_problem(self.label, error.what, error.fix, error.evidence))
        self._peer.close()
        evidence = (await self._pipe.stderr_tail()).splitlines()[-8:]
        if damage := self._peer.damage:
            fix = "see whether a start-up file or a program in the background writes to the login"
            return LoginError(host_problem(self.label, str(damage), fix, evidence))
        return LoginError(host_problem(self.label, "the connection was lost", "", evidence))


@dataclass(frozen=True)
class _HostChannel:
    """Carries a feature's calls to a host's gateway or, given a run, to that run's agent."""

    host: HostConnection
    timeout: float | None
    run: RunId | None
    feature: str

    async def call(self, op: str, /, **arguments: Any) -> Any:
        call = self._send(self.host._peer.call, op, arguments, is_stream=False)
        try:
            with _logged(self.host.label, op):
                return await asyncio.wait_for(call, self.timeout)
        except TimeoutError:
            raise self.host.no_answer(self.timeout or 0) from None
        except (RemoteError, OSError) as error:
            raise await self.host._translate(error) from None

    async def stream(self, op: str, /, **arguments: Any) -> AsyncGenerator[Any, None]:
        try:
            with _logged(self.host.label, op):
                async with aclosing(
                    self._send(self.host._peer.stream, op, arguments, is_stream=True)
                ) as items:
                    async for item in items:
                        yield item
        except (RemoteError, OSError) as error:
            raise await self.host._translate(error) from None

    def _send(
        self, send: Callable[..., T], op: str, arguments: dict[str, Any], is_stream: bool
    ) -> T:
        if self.run:
            return send("agent", run=self.run, op=op, arguments=arguments, is_stream=is_stream)
        return send("gateway", feature=self.feature, op=op, arguments=arguments)


@contextmanager
def _logged(label: str, what: str) -> Iterator[None]:
    """Log a step and its duration for -v. Never its arguments, which may be secret."""
    if what.startswith(_FEEDING) or not logger.isEnabledFor(logging.DEBUG):
        yield
        return
    logger.debug("%s: %s ...", label, what)
    begun = time.monotonic()
    outcome = "done"
    try:
        yield
    except BaseException as error:
        outcome = f"ended by {type(error).__name__}"
        raise
    finally:
        logger.debug("%s: %s %s after %.3f s", label, what, outcome, time.monotonic() - begun)
