"""The connections between a mount's client and its server.

A client has a few *channels*, each with one request at a time. It numbers them, and sends a request
again over a new connection until it has the answer. The server remembers each channel's last
answer, so a request is applied once however often it arrives.
"""

from __future__ import annotations

import errno
import json
import mmap
import queue
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from struct import Struct
from typing import Any, TypedDict, TypeVar

from ...base import timeouts
from ...base.debug import logger
from ...base.tls import TlsSocket
from . import fuse
from .polling import is_readable_soon

_MOUNT_CONNECTION_TIMEOUT = 1.0
"""For each try to reach a mount's server again. The kernel's own tries grow ever rarer."""
T = TypeVar("T")

PREFIX = Struct("<I4xQ")
"""Before each request: the length of the whole, and its number on the channel.

After the request come the handles of the files that have been closed since the last one.
"""
BODY = PREFIX.size + fuse.IN_HEADER.size
"""Where a request's body begins in its message."""
CHANNELS = 8
"""For the kernel's requests. The next one has the heartbeats."""
READ_AHEAD_CHANNELS = range(CHANNELS + 1, CHANNELS + 3)
SAME_AGAIN = fuse.reply(0, error=errno.EALREADY)
"""Stands for a large reply that is the same as the channel's last."""
LARGE = 2**16
"""A message of this size takes longer than its round trip."""
_RETRY_INTERVAL = 0.1


class Greeting(TypedDict):
    """What a client sends first on each connection. The server answers with whether it knows it."""

    export: str
    """The server's random name, since another may have its port by now."""
    session: str
    is_new: bool
    channel: int
    uid: int
    gid: int
    project: str
    """The client's path of the directory to which links are translated, if there is one."""


class Lost(Exception):
    """The server has ended, or has given this client up."""


def new_buffer() -> memoryview:
    """Room for the largest message. Only the pages that get used take memory."""
    return memoryview(mmap.mmap(-1, fuse.MOST_BYTES + 8192, mmap.MAP_PRIVATE))


def receive(
    connection: TlsSocket, buffer: memoryview, on_large: Callable[[], object] | None = None
) -> memoryview:
    """The next message, which begins with its length. The peer sends no other until it is asked."""
    size = connection.receive(buffer, fuse.U32.size)
    (length,) = fuse.U32.unpack_from(buffer)
    if length > len(buffer):
        raise ConnectionAbortedError(f"a message of {length} bytes is too long")
    if on_large and length >= LARGE:
        on_large()
    if size < length:
        connection.receive(buffer[size:], length - size)
    return buffer[:length]


def send_json(connection: TlsSocket, value: object) -> None:
    text = json.dumps(value).encode()
    connection.send(fuse.U32.pack(fuse.U32.size + len(text)) + text)


def receive_json(connection: TlsSocket, buffer: memoryview) -> Any:
    return json.loads(bytes(receive(connection, buffer)[fuse.U32.size :]))


def tune(connection: socket.socket) -> None:
    """Have the kernel end a connection that falls silent, so that a slow disk needs no limit."""
    options = {
        socket.TCP_NODELAY: 1,
        socket.TCP_KEEPIDLE: int(timeouts.HEARTBEAT),
        socket.TCP_KEEPINTVL: 1,
        socket.TCP_USER_TIMEOUT: int(timeouts.AGENT_SILENCE * 1000),
    }
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Channel:
    """The client's end of one channel. One thread at a time may use it."""

    def __init__(self, address: tuple[str, int], tls: ssl.SSLContext, greeting: Greeting) -> None:
        self._address = address
        self._tls = tls
        self._greeting = greeting
        self._connection: TlsSocket | None = None
        self._number = 0
        self._buffer = new_buffer()

    def connect(self, timeout: float) -> TlsSocket:
        plain = socket.create_connection(self._address, timeout)
        connection = self._connection = TlsSocket(plain, self._tls)
        tune(plain)
        plain.settimeout(timeouts.CALL)
        connection.shake_hands()
        send_json(connection, self._greeting)
        if not receive_json(connection, self._buffer):
            raise Lost("its server no longer knows it")
        self._greeting["is_new"] = False
        plain.settimeout(None)
        return connection

    def call(self, message: memoryview, on_delay: Callable[[], object] | None = None) -> memoryview:
        """The reply, which lasts until the next call. `message` begins with room for `PREFIX`.

        A caller that gives `on_delay` expects the reply at once, and is told if it takes longer.
        """

        def exchange(connection: TlsSocket) -> memoryview:
            connection.send(message)
            if on_delay and not is_readable_soon(connection.plain.fileno()):
                on_delay()
            return receive(connection, self._buffer, on_delay)

        return self._insist(message, exchange)

    def call_if(self, message: memoryview, condition: Callable[[], bool]) -> memoryview | None:
        """As `call`. The last byte waits for the condition, and so the server cannot begin."""

        def exchange(connection: TlsSocket) -> memoryview | None:
            connection.send(message[:-1])
            if not condition():
                self._disconnect()
                return None
            connection.send(message[-1:])
            return receive(connection, self._buffer)

        return self._insist(message, exchange)

    def ask(self, request: bytes) -> memoryview:
        """As `call`, for a request of the client's own."""
        return self.call(memoryview(bytearray(PREFIX.size) + request))

    def _insist(self, message: memoryview, exchange: Callable[[TlsSocket], T]) -> T:
        """This outlasts any outage. It is for the client as a whole to give up."""
        self._number += 1
        PREFIX.pack_into(message, 0, len(message), self._number)
        was_silent = False
        while True:
            try:
                return exchange(self._connection or self.connect(_MOUNT_CONNECTION_TIMEOUT))
            except ssl.SSLCertVerificationError:
                raise Lost("another cluster has its server's port") from None
            except ConnectionRefusedError:
                if not was_silent:  # After silence, a refusal may be a firewall's.
                    raise Lost("its server has ended") from None
            except OSError as error:
                logger.debug("channel %d connects again: %r", self._greeting["channel"], error)
                was_silent |= not isinstance(error, (ConnectionError, ssl.SSLError))
            self._disconnect()
            time.sleep(_RETRY_INTERVAL)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.plain.close()
            self._connection = None


class Channels:
    """Those for the kernel's requests. The last one used is next, so few ever connect."""

    def __init__(self, channels: Iterable[Channel]) -> None:
        self._free: list[Channel] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # A semaphore, but in C.
        for each in channels:
            self.give_back(each)

    def take(self) -> Channel:
        self._permits.get()
        return self._free.pop()

    def give_back(self, channel: Channel) -> None:
        self._free.append(channel)
        self._permits.put(None)
