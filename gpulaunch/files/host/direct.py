"""A direct connection for batches: from one host to the next, or between a host and a controller.

It is mutual TLS with a certificate that is made for one transfer, so the hosts need no SSH keys
for each other. A thread does the work, several times as fast as SSH or an event loop would.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import tempfile
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from struct import Struct
from typing import Any, TypeVar, cast

from ...base.debug import ignoring
from ...base.ports import listen
from ...base.run_id import CA, KEY
from ...base.tls import TlsSocket, tls_context_of
from ...base.waiting import background, first
from ...base.wire import MAX_FRAME
from ..messages import DirectAddress

_TRANSFER_STALL_TIMEOUT = 60.0
"""After this without a byte, a transfer counts as broken."""
T = TypeVar("T")

_LENGTH = Struct("!I")
_ACCEPTED = b"accepted"


class DirectConnection:
    """Either end. Its methods raise ConnectionError once it has broken."""

    def __init__(self, plain: socket.socket, tls: ssl.SSLContext) -> None:
        self.is_open = True
        plain.settimeout(_TRANSFER_STALL_TIMEOUT)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = TlsSocket(plain, tls)
        self._thread = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None

    async def shake_hands(self) -> None:
        await self._finish(self._begin(self._socket.shake_hands))

    async def send(self, batch: bytes) -> None:
        """This waits only for the batch before it, unless it is the empty one that comes last."""
        if self._sending:
            await self._finish(self._sending)
        self._sending = self._begin(self._socket.send, _LENGTH.pack(len(batch)), batch)
        if not batch:
            await self._finish(self._sending)

    async def receive(self) -> bytes:
        return await self._finish(self._begin(self._read))

    async def batches(self) -> AsyncGenerator[bytes, None]:
        """All up to the empty one. The next is read while the caller is busy with one."""
        reading = asyncio.create_task(self.receive())
        try:
            while batch := await reading:
                reading = asyncio.create_task(self.receive())
                yield batch
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        with ignoring(OSError):  # This wakes the thread.
            self._socket.plain.shutdown(socket.SHUT_RDWR)
        self._thread.submit(self._socket.plain.close)
        self._thread.shutdown(wait=False)

    def _begin(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        if not self.is_open:
            raise ConnectionError("the direct connection is closed")
        return self._thread.submit(work, *arguments)

    async def _finish(self, work: Future[T]) -> T:
        try:
            return await asyncio.wrap_future(work)
        except OSError as error:
            self.close()
            raise ConnectionError(f"the direct connection has broken: {error}") from None

    def _read(self) -> bytes:
        (length,) = _LENGTH.unpack(self._read_exactly(_LENGTH.size))
        if length > MAX_FRAME:
            raise ConnectionAbortedError(f"a batch of {length} bytes is too long")
        return self._read_exactly(length)

    def _read_exactly(self, size: int) -> bytes:
        data = bytearray(size)
        self._socket.receive(memoryview(data), size)
        return cast(bytes, data)  # Nobody changes it, and a copy would take time.


class Listener:
    """A port for one `connect`, and then its connection."""

    def __init__(self, keys: Mapping[str, bytes], ports: list[int]) -> None:
        self.connection: DirectConnection | None = None
        self.token = os.urandom(8).hex()
        """Two hosts may have one address, such as Docker's, so a caller must name whom it wants."""
        self._tls = _tls_context(keys, ssl.PROTOCOL_TLS_SERVER)
        self._socket = listen("", ports)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._tasks = [background(self._accept_all())]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.connection:
            self.connection.close()

    async def _accept_all(self) -> None:
        with self._socket, ignoring(OSError):
            while True:
                plain, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                self._tasks.append(background(self._admit(plain)))

    async def _admit(self, plain: socket.socket) -> None:
        with ignoring(OSError), ExitStack() as unless_admitted:
            connection = DirectConnection(plain, self._tls)
            unless_admitted.callback(connection.close)
            await connection.shake_hands()
            if await connection.receive() == self.token.encode() and not self.connection:
                unless_admitted.pop_all()
                self.connection = connection
                self._tasks[0].cancel()
                await connection.send(_ACCEPTED)


async def connect(
    keys: Mapping[str, bytes], address: DirectAddress, timeout: float
) -> DirectConnection | None:
    """Try all of a listener's addresses at once. None if that fails."""
    tls = _tls_context(keys, ssl.PROTOCOL_TLS_CLIENT)
    chosen = asyncio.Future[DirectConnection]()

    async def reach(ip: str) -> None:
        with ignoring(OSError), ExitStack() as unless_chosen:
            plain = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
            unless_chosen.callback(plain.close)
            plain.setblocking(False)
            await asyncio.get_running_loop().sock_connect(plain, (ip, address["port"]))
            connection = DirectConnection(plain, tls)
            unless_chosen.callback(connection.close)
            await connection.shake_hands()
            await connection.send(address["token"].encode())
            if await connection.receive() == _ACCEPTED:
                unless_chosen.pop_all()
                chosen.set_result(connection)

    async def reach_all() -> None:
        await asyncio.gather(*(reach(each["ip"]) for each in address["addresses"]))

    await first(chosen, reach_all(), timeout=timeout)
    return chosen.result() if chosen.done() else None


def _tls_context(keys: Mapping[str, bytes], side: ssl._SSLMethod) -> ssl.SSLContext:
    # OpenSSL wants files. These have no name, and conda's Python lacks `os.memfd_create`.
    with tempfile.TemporaryFile(buffering=0) as ca, tempfile.TemporaryFile(buffering=0) as key:
        for file, name in ((ca, CA), (key, KEY)):
            file.write(keys[name])
            file.seek(0)  # macOS opens these paths at the descriptor's position.
        return tls_context_of(f"/dev/fd/{ca.fileno()}", f"/dev/fd/{key.fileno()}", side)
