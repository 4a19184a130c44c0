"""Mutual TLS with a cluster's own certificate."""

from __future__ import annotations

import mmap
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from .run_id import CA, KEY

_AT_ONCE = 2**17


def tls_context(directory: Path, side: ssl._SSLMethod) -> ssl.SSLContext:
    """Presents the cluster's certificate from that directory, and accepts no other."""
    return tls_context_of(directory / CA, directory / KEY, side)


def tls_context_of(authority: Path | str, key: Path | str, side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(authority)
    context.load_cert_chain(key)
    return context


class TlsSocket:
    """TLS on a connected, blocking socket, for one thread at a time. Its methods raise OSError.

    `ssl.SSLSocket` makes three system calls and a packet for each 16 KiB, which halves the speed.
    """

    def __init__(self, plain: socket.socket, context: ssl.SSLContext) -> None:
        self.plain = plain
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._buffer = memoryview(mmap.mmap(-1, _AT_ONCE, mmap.MAP_PRIVATE))
        # Once glibc has freed this much at once, it reuses smaller blocks without page faults.
        bytes(2**24)

    def shake_hands(self) -> None:
        while True:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                break
            self._flush()
            self._fill()
        self._flush()

    def send(self, *pieces: bytes | memoryview) -> None:
        """The socket's time limit is for each part, so a slow link does not count as broken."""
        for piece in pieces:
            while len(piece) > _AT_ONCE:
                self._tls.write(memoryview(piece)[:_AT_ONCE])
                self._flush()
                piece = memoryview(piece)[_AT_ONCE:]
            if piece:
                self._tls.write(piece)
        self._flush()

    def receive(self, buffer: memoryview, least: int) -> int:
        """Read at least so many bytes into the buffer. Returns how many."""
        size = 0
        if least > 0 and not (self._incoming.pending or self._tls.pending()):
            self._fill()
        while size < least:
            try:
                count: int = self._tls.read(len(buffer) - size, buffer[size:])  # type: ignore[assignment]
            except ssl.SSLWantReadError:
                self._fill()
                continue
            if not count:
                raise ConnectionResetError("the connection was closed")
            size += count
        return size

    def _flush(self) -> None:
        self.plain.sendall(self._outgoing.read())

    def _fill(self) -> None:
        count = self.plain.recv_into(self._buffer)
        if not count:
            raise ConnectionResetError("the connection was closed")
        self._incoming.write(self._buffer[:count])


def clear_tls_errors() -> None:
    """Empty this thread's queue of OpenSSL errors. Call it once a TLS socket has failed.

    With newer OpenSSL, a write to a dead peer leaves its error there, and Python raises that for
    the next healthy connection that would block (CPython's issue 148594). Python has no call that
    empties the queue, but does so when it refuses a list of ciphers.
    """
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
