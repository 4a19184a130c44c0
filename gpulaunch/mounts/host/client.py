"""The process behind one mount. It passes the kernel's requests on to the server.

A thread takes a request, sends it and hands the reply back, with no other thread in between. When
the server is lost this process ends, and the mount stays as a dead one: every call on it fails, and
nothing can reach the directory below it.
"""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import signal
import ssl
import threading
import time
from dataclasses import dataclass

from ...base import timeouts
from ...base.debug import ignoring
from . import channel, fuse
from .channel import BODY, PREFIX, Channel, Channels, Greeting, Lost
from .long_reads import LongReads, is_long_read
from .long_writes import PIECE, LongWrites, is_piece
from .polling import is_readable_soon
from .readers import Readers

_TICK = 0.2
_MOST_CLOSED = 64
_LONGEST_LOCK_PAUSE = 0.02
_CLOSING_TIME = 0.05
"""The kernel reports a file's last close afterwards, so a `flock` may outlast it by so long."""
_PF_EXITING = 4


@dataclass(slots=True)
class _Waiting:
    """A request that the kernel has no reply to yet."""

    pid: int
    since: float
    is_interrupted: bool = False
    is_abandoned: bool = False
    """Whether its caller has died. It is sent all the same, as it may have arrived already."""


class Client:
    """Gives up on a server that is silent for `patience` seconds."""

    def __init__(
        self,
        address: tuple[str, int],
        export: str,
        tls: ssl.SSLContext,
        patience: float,
        project: str = "",
    ) -> None:
        """Raises OSError or `Lost` if the server cannot be reached."""
        greeting = Greeting(
            export=export,
            session=os.urandom(8).hex(),
            is_new=True,
            channel=channel.CHANNELS,
            uid=os.geteuid(),
            gid=os.getegid(),
            project=project,
        )

        def new_channel(number: int) -> Channel:
            return Channel(address, tls, {**greeting, "is_new": False, "channel": number})

        self._heartbeats = Channel(address, tls, greeting.copy())
        self._heartbeats.connect(timeouts.PORT_PROBE)
        self._channels = Channels(map(new_channel, range(channel.CHANNELS)))
        ahead = map(new_channel, channel.READ_AHEAD_CHANNELS)
        self._long_reads = LongReads(ahead, self._tell_kernel)
        self._long_writes = LongWrites(self._channels, self._tell_kernel)
        self._patience = patience
        self._last_heard = time.monotonic()
        self._failure: Exception | None = None
        self._has_ended = threading.Event()
        self._waiting: dict[int, _Waiting] = {}
        self._lockers: dict[tuple[int, int], int] = {}
        """By node and owner, those who may have record locks: the handle of their first."""
        self._closed: list[bytes] = []
        """The handles of closed files, which go to the server with the next request."""
        self._closing = threading.Lock()
        self._readers = Readers(self._next_request, self._handle, self._fail)
        self._can_map_uncached = False

    def run(self, device: int) -> None:
        """Serve that descriptor of /dev/fuse until it is unmounted. Raises `Lost`."""
        self._device = device
        self._readers.start()
        beating = threading.Thread(target=self._beat, daemon=True)
        beating.start()
        while not self._has_ended.wait(_TICK):
            if time.monotonic() - self._last_heard > self._patience:
                raise Lost(f"its server was out of reach for {self._patience:g} s")
            self._readers.relieve()  # It may be stuck in a connection.
            self._release_the_dying()
        if self._failure:
            raise self._failure
        beating.join(timeouts.LAST_MESSAGE)

    def close(self) -> None:
        """Have `run` say goodbye and return."""
        self._has_ended.set()

    def _beat(self) -> None:
        try:
            while not self._has_ended.wait(timeouts.HEARTBEAT / 2):
                self._heartbeats.ask(fuse.request(fuse.NOTHING))
                self._last_heard = time.monotonic()
            self._heartbeats.ask(fuse.request(fuse.DESTROY))
        except Lost as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._has_ended.set()

    def _release_the_dying(self) -> None:
        """Even SIGKILL waits for the reply. Other signals do not interrupt a local disk either."""
        for unique, waiting in list(self._waiting.items()):
            is_slow = time.monotonic() - waiting.since > _TICK
            if is_slow and waiting.pid and not waiting.is_abandoned and _is_dying(waiting.pid):
                waiting.is_interrupted = waiting.is_abandoned = True
                self._tell_kernel(fuse.reply(unique, error=errno.EINTR))

    # The kernel

    def _next_request(self, buffer: memoryview) -> int:
        """Put it behind room for the prefix. Returns where it ends, or 0 once it is unmounted."""
        is_calm = not (self._waiting or self._long_writes.has_news)
        is_coming = is_calm and is_readable_soon(self._device)
        if self._closed and not is_coming:
            buffer[PREFIX.size : BODY] = fuse.request(fuse.NOTHING)
            return BODY
        while True:
            try:
                return PREFIX.size + os.readv(self._device, [buffer[PREFIX.size :]])
            except OSError as error:
                if error.errno == errno.ENODEV:
                    self._has_ended.set()
                    return 0
                if error.errno != errno.ENOENT:  # That request was withdrawn.
                    raise

    def _tell_kernel(self, message: bytes | memoryview) -> None:
        try:
            os.write(self._device, message)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # Nobody waits for it any more.
                raise

    # Requests

    def _handle(self, buffer: memoryview, size: int) -> None:
        _, opcode, unique, node, pid = fuse.IN_HEADER.unpack_from(buffer, PREFIX.size)
        body = buffer[BODY:size]
        if self._handle_here(opcode, unique, node, body):
            return
        is_alone = not self._waiting
        waiting = self._waiting[unique] = _Waiting(pid, time.monotonic())
        if is_piece(opcode, body):
            self._readers.relieve()
            self._long_writes.send(unique, buffer[:size])
        elif is_alone and is_long_read(opcode, body):
            self._readers.relieve()
            self._long_reads.answer(unique, node, body)
        else:
            self._ask_server(opcode, unique, self._with_closed(buffer, size), waiting, is_alone)
        self._waiting.pop(unique, None)

    def _with_closed(self, buffer: memoryview, size: int) -> memoryview:
        """The message that ends there, with the closed files' handles after it."""
        if not self._closed:
            return buffer[:size]
        with self._closing:
            handles = b"".join(self._closed)
            self._closed.clear()
        buffer[size : size + len(handles)] = handles
        return buffer[: size + len(handles)]

    def _ask_server(
        self, opcode: int, unique: int, message: memoryview, waiting: _Waiting, is_alone: bool
    ) -> None:
        is_lock = opcode in (fuse.SETLK, fuse.SETLKW)
        if is_lock or not is_alone or len(message) >= channel.LARGE:
            self._readers.relieve()
            self._long_writes.wait()
            if opcode in (fuse.FLUSH, fuse.RELEASE):
                self._wait_for_abandoned(waiting.since)
        error = self._long_writes.error_for(opcode, message[BODY:])
        if error:
            self._tell_kernel(fuse.reply(unique, error=error))
        elif is_lock:
            self._lock(message, waiting)
        else:
            self._pass_on(opcode, message, is_alone)

    def _pass_on(self, opcode: int, message: memoryview, is_alone: bool) -> None:
        used = self._channels.take()
        reply = used.call(message, self._readers.relieve if is_alone else None)
        if opcode in (fuse.OPEN, fuse.CREATE) and len(reply) > fuse.OUT_HEADER.size:
            self._choose_caching(message, reply)
        if opcode != fuse.NOTHING:
            self._tell_kernel(reply)
        self._channels.give_back(used)

    def _wait_for_abandoned(self, before: float) -> None:
        """A killed process's last write must not arrive after its locks have gone to others."""
        while any(w.is_abandoned and w.since < before for w in list(self._waiting.values())):
            time.sleep(_LONGEST_LOCK_PAUSE)

    def _handle_here(self, opcode: int, unique: int, node: int, body: memoryview) -> bool:
        """Returns whether the request needs no server."""
        if opcode == fuse.FLUSH:  # As a rule every write has arrived, so only locks are left.
            _, owner = fuse.FLUSH_IN.unpack_from(body)
            if self._lockers.pop((node, owner), None) or self._long_writes.has_news:
                return False
            self._tell_kernel(fuse.reply(unique))
        elif opcode in (fuse.RELEASE, fuse.RELEASEDIR):
            (handle,) = fuse.U64.unpack_from(body)
            for key, first in list(self._lockers.items()):
                if first == handle:
                    self._lockers.pop(key, None)
            if self._waiting or self._long_writes.has_news or len(self._closed) == _MOST_CLOSED:
                return False
            with self._closing:
                self._closed.append(fuse.U64.pack(handle))
            self._tell_kernel(fuse.reply(unique))
        elif opcode == fuse.IOCTL:
            self._tell_kernel(fuse.reply(unique, error=errno.ENOTTY))
        elif opcode == fuse.INTERRUPT:
            waiting = self._waiting.get(fuse.U64.unpack_from(body)[0])
            if waiting:
                waiting.is_interrupted = True
            else:  # Its thread has yet to note it, so the kernel is to say it again.
                self._tell_kernel(fuse.reply(unique, error=errno.EAGAIN))
        elif opcode == fuse.INIT:
            self._tell_kernel(fuse.reply(unique, self._negotiate(body)))
        else:
            return opcode in (fuse.FORGET, fuse.BATCH_FORGET)  # The server forgets by itself.
        return True

    def _negotiate(self, body: memoryview) -> bytes:
        _, _, readahead, flags = fuse.INIT_IN.unpack_from(body)
        if flags & fuse.INIT_EXT:
            flags |= fuse.U32.unpack_from(body, fuse.INIT_IN.size)[0] << 32
        flags &= (
            fuse.ASYNC_READ
            | fuse.POSIX_LOCKS
            | fuse.ATOMIC_O_TRUNC
            | fuse.BIG_WRITES
            | fuse.FLOCK_LOCKS
            | fuse.AUTO_INVAL_DATA
            | fuse.PARALLEL_DIROPS
            | fuse.HANDLE_KILLPRIV
            | fuse.MAX_PAGES
            | fuse.INIT_EXT
            | fuse.DIRECT_IO_ALLOW_MMAP
        )
        self._can_map_uncached = bool(flags & fuse.DIRECT_IO_ALLOW_MMAP)
        return fuse.INIT_OUT.pack(
            *fuse.VERSION,
            readahead,
            flags & 0xFFFFFFFF,
            *(channel.CHANNELS, channel.CHANNELS),  # Requests in the background.
            PIECE,
            1,  # Times are exact to the nanosecond.
            fuse.MOST_BYTES // mmap.PAGESIZE,
            flags >> 32,
        )

    def _choose_caching(self, message: memoryview, reply: memoryview) -> None:
        """Have reads and writes pass the page cache by, unless that would rule `mmap` out.

        Before Linux 6.6 it would. There the kernel drops a file's pages when it is opened, and
        before any read at which its size or time has changed.
        """
        (flags,) = fuse.U32.unpack_from(message, BODY)
        if self._can_map_uncached or flags & (os.O_WRONLY | os.O_APPEND):
            place = len(reply) - fuse.OPEN_OUT.size
            handle, _ = fuse.OPEN_OUT.unpack_from(reply, place)
            fuse.OPEN_OUT.pack_into(reply, place, handle, fuse.FOPEN_DIRECT_IO)

    def _lock(self, message: memoryview, waiting: _Waiting) -> None:
        """Wait by asking again and again, so that a waiter holds no channel and can give up."""
        _, opcode, unique, node, _ = fuse.IN_HEADER.unpack_from(message, PREFIX.size)
        handle, owner, _, _, kind, flags = fuse.LOCK_IN.unpack_from(message, BODY)
        is_flock = flags & fuse.LK_FLOCK
        pause = 0.001
        while True:
            used = self._channels.take()
            error = -fuse.OUT_HEADER.unpack_from(used.call(message))[1]
            self._channels.give_back(used)
            if not is_flock:
                self._lockers.setdefault((node, owner), handle)
            may_be_closing = is_flock and time.monotonic() - waiting.since < _CLOSING_TIME
            if error != errno.EAGAIN or not (opcode == fuse.SETLKW or may_be_closing):
                break
            if waiting.is_interrupted and opcode == fuse.SETLKW:
                error = errno.EINTR
                break
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_LOCK_PAUSE)
        if not error and kind != fcntl.F_UNLCK:  # The lock's last holder may have written.
            notice = fuse.INVAL_INODE.pack(node)
            self._tell_kernel(fuse.reply(0, notice, error=-fuse.NOTIFY_INVAL_INODE))
        self._tell_kernel(fuse.reply(unique, error=error))


def _is_dying(pid: int) -> bool:
    """Whether that thread is exiting, or has a fatal signal, which the kernel notes as SIGKILL."""
    with ignoring(OSError), open(f"/proc/{pid}/task/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        flags = int(fields[6])
        pending = int(fields[28])
        return bool(flags & _PF_EXITING or pending & 1 << signal.SIGKILL - 1)
    return False
