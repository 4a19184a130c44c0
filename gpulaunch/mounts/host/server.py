"""The process that serves one directory to the clients that have the cluster's certificate."""

from __future__ import annotations

import math
import os
import resource
import socket
import ssl
import threading
import time
from dataclasses import dataclass, field

from ...base import timeouts
from ...base.debug import ignoring, logger
from ...base.tls import TlsSocket
from . import channel, fuse
from .channel import Greeting
from .nodes import Nodes
from .operations import Operations, Reply
from .polling import is_readable_soon

_TICK = 0.1


@dataclass
class _LastAnswer:
    """What the server remembers of one channel."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    number: int = 0
    reply: Reply = ()


class _Session:
    """One client, through all of its connections."""

    def __init__(self, operations: Operations) -> None:
        self.last_heard = time.monotonic()
        self.has_ended = False
        self._operations = operations
        self._last = [_LastAnswer() for _ in range(channel.READ_AHEAD_CHANNELS.stop)]

    def answer(self, channel_number: int, message: memoryview) -> Reply | None:
        """None for what an earlier connection delivers late, and once the session has ended."""
        _, number = channel.PREFIX.unpack_from(message)
        request = message[channel.PREFIX.size :]
        last = self._last[channel_number]
        with last.lock:
            if self.has_ended or number < last.number:
                return None
            self.last_heard = time.monotonic()
            if number > last.number:
                reply = self._operations.answer(request)
                is_same = len(reply) > 1 and reply == last.reply
                last.reply = (channel.SAME_AGAIN,) if is_same else reply
                last.number = number
            if fuse.IN_HEADER.unpack_from(request)[1] == fuse.DESTROY:
                self.end()
            return last.reply

    def end(self) -> None:
        self.has_ended = True
        self._operations.close()


class Server:
    """Serves `directory` on that listener, with a thread for each connection.

    A client that is silent for `patience` seconds loses its open files and its locks.
    """

    def __init__(
        self,
        directory: str,
        listener: socket.socket,
        tls: ssl.SSLContext,
        patience: float,
        project: str = "",
    ) -> None:
        self.export = os.urandom(8).hex()
        self._nodes = Nodes(directory)
        self._listener = listener
        self._tls = tls
        self._patience = patience
        self._project = project
        self._sessions: dict[str, _Session] = {}
        self._last_served: TlsSocket | None = None
        self._closes_at = math.inf
        self._changed = threading.Event()

    def close(self, grace: float) -> None:
        """Have `run` return once no client is left, or after the grace."""
        self._patience = min(self._patience, timeouts.AGENT_SILENCE)
        self._closes_at = time.monotonic() + grace
        self._changed.set()

    def run(self) -> None:
        os.umask(0)  # The client's kernel has applied the caller's.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        threading.Thread(target=self._accept, daemon=True).start()
        while time.monotonic() < self._closes_at:
            if self._closes_at < math.inf and not self._sessions:
                return
            self._changed.wait(_TICK)
            self._changed.clear()
            self._nodes.unpin_old_files()
            for name, session in list(self._sessions.items()):
                if time.monotonic() - session.last_heard > self._patience:
                    logger.debug("the client %s is silent, and loses its locks", name)
                    session.end()
                if session.has_ended:
                    del self._sessions[name]

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:  # Such as a lack of descriptors, which may pass.
                logger.debug("cannot accept a connection: %s", error)
                time.sleep(_TICK)
                continue
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, plain: socket.socket) -> None:
        with ignoring(OSError), plain:
            channel.tune(plain)
            plain.settimeout(timeouts.CALL)
            connection = TlsSocket(plain, self._tls)
            connection.shake_hands()
            self._answer_all(connection)

    def _answer_all(self, connection: TlsSocket) -> None:
        buffer = channel.new_buffer()
        greeting: Greeting = channel.receive_json(connection, buffer)
        session = self._find_session(greeting)
        channel.send_json(connection, bool(session))
        connection.plain.settimeout(None)
        is_alone = False
        while session:
            if is_alone:  # Otherwise it would take the GIL from threads that have work.
                is_readable_soon(connection.plain.fileno())
            message = channel.receive(connection, buffer)
            is_alone = self._last_served is connection
            self._last_served = connection
            reply = session.answer(greeting["channel"], message)
            if reply is None:
                return
            connection.send(*reply)

    def _find_session(self, greeting: Greeting) -> _Session | None:
        if greeting["export"] != self.export:
            return None
        if greeting["is_new"]:
            operations = Operations(self._nodes, greeting, self._project)
            self._sessions.setdefault(greeting["session"], _Session(operations))
        session = self._sessions.get(greeting["session"])
        return session if session and not session.has_ended else None
