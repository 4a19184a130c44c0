"""A local port that leads to a port on a host. It needs no port forwarding from sshd."""

from __future__ import annotations

import asyncio
import itertools
from contextlib import aclosing, suppress
from typing import Self

from gpulaunch.base.ownership import is_own_connection
from gpulaunch.cluster.calls import GatewayCalls
from gpulaunch.cluster.state.record import HostRecord
from gpulaunch.errors import HostError, InputError, Problem

from .pool import ConnectionPool

_CHUNK = 2**20
stream_keys = itertools.count()


class Tunnel:
    """A listener on loopback, for this account alone.

    It logs in when first used, and again after a lost connection.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        host: HostRecord,
        target: tuple[str, int],
        local_port: int = 0,
        *,
        or_any_port: bool = False,
    ) -> None:
        self.port = local_port
        self._pool = pool
        self._host = host
        self._target = target
        self._or_any_port = or_any_port
        self._relays: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        try:
            self._server = await asyncio.start_server(
                self._accept, "127.0.0.1", self.port, limit=_CHUNK
            )
        except OSError as error:
            if not (self._or_any_port and self.port):
                what = f"cannot listen here: {error.strerror}"
                fix = f"choose another local port, such as --forward 9999:{self._target[1]}"
                raise InputError(Problem(f"port {self.port}", what, fix)) from None
            self.port = 0
            return await self.__aenter__()
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._server.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        key = next(stream_keys)
        sender = None
        ends = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
        try:
            # At the far end the connection will be the owner's, so it must be at this end too.
            if not (all(ends) and await asyncio.to_thread(is_own_connection, *ends)):
                return
            with suppress(HostError, OSError):
                gateway = (await self._pool.connect(self._host)).gateway(None)
                async with aclosing(gateway.open_tunnel(key, *self._target)) as incoming:
                    async for data in incoming:
                        if data is None:
                            sender = asyncio.create_task(_send(gateway, key, reader))
                        else:
                            writer.write(data)
                            await writer.drain()
        finally:
            if sender:
                sender.cancel()
            writer.close()


async def _send(gateway: GatewayCalls, key: int, reader: asyncio.StreamReader) -> None:
    with suppress(HostError):
        with suppress(OSError):
            while data := await reader.read(_CHUNK):
                await gateway.feed(key, data)
        await gateway.feed(key, b"")
