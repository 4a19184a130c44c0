"""A gateway's part in a transfer: it says what it lacks, stores that, and passes all of it on."""

from __future__ import annotations

import asyncio
import errno
import itertools
from collections import deque
from contextlib import ExitStack, aclosing
from pathlib import Path

from ...base import locks
from ...base.debug import ignoring
from ...base.rpc import RemoteError
from ..messages import DirectAddress, MissingObjects, TransferRequest
from . import direct
from .batches import decompress
from .direct import DirectConnection
from .put import Installation
from .store import ChangedObjectError, ObjectStore, ObjectWriter

_HOST_TO_HOST_TIMEOUT = 6.0
"""After this, a host gets its files from the controller and not from another host."""
_FULL = (errno.ENOSPC, errno.EDQUOT)
_BATCHES_UNDER_WAY = 4
_MOST_NAMED = 100_000
"""Objects in one answer. More take more rounds, so that the controller's memory stays bounded."""


class Receiver:
    """One transfer into one store. It goes in rounds: `missing`, connections, and batches."""

    def __init__(self, request: TransferRequest) -> None:
        self.installation: Installation | None = None
        if isinstance(request["store"], str):
            self.store = ObjectStore(Path(request["store"]))
        else:
            self.installation = Installation(request["store"])
            self.store = self.installation.store
        self._request = request
        self._has_claim = False
        self._held = ExitStack()
        self._writer = ObjectWriter(self.store, {})
        self._error: RemoteError | OSError | None = None
        self._upstream: DirectConnection | None = None
        self._downstream: DirectConnection | None = None
        self._in_order = asyncio.Lock()

    def open(self) -> None:
        self.store.create()
        self._held.enter_context(locks.mark_in_use(self.store.directory))

    async def missing(self) -> MissingObjects | None:
        """None if a host with the same disk has claimed this transfer."""
        self._disconnect()
        async with self._in_order:
            return await asyncio.to_thread(self._missing)

    async def pass_on_to(self, keys: dict[str, bytes], address: DirectAddress) -> bool:
        self._downstream = await direct.connect(keys, address, _HOST_TO_HOST_TIMEOUT)
        return bool(self._downstream)

    async def receive(self, upstream: DirectConnection) -> bool:
        """False if the sender has broken off."""
        self._upstream = upstream
        under_way: deque[asyncio.Task[None]] = deque()
        try:
            async with aclosing(upstream.batches()) as batches:
                async for batch in batches:
                    under_way.append(asyncio.create_task(self.take(batch)))
                    if len(under_way) == _BATCHES_UNDER_WAY:
                        await under_way.popleft()
        except ConnectionError:
            if self._error:  # We have hung up ourselves.
                await self.take(b"")
            self._disconnect()
            return False
        finally:
            await asyncio.gather(*under_way, return_exceptions=True)  # The next `take` raises it.
        await self.take(b"")
        return True

    async def take(self, batch: bytes) -> None:
        """An empty batch ends the round. A full disk here does not hold up the hosts after us."""
        await asyncio.shield(self._take_in_order(batch))
        is_passing_on = batch and self._downstream and self._downstream.is_open
        if not self._error or is_passing_on:
            return
        if self._upstream:
            self._upstream.close()
        if isinstance(self._error, OSError) and self._error.errno in _FULL:
            what = f"{self.store.directory.parent} has filled up: {self._error.strerror}"
            raise RemoteError(what, self._request["when_full"])
        raise self._error

    def close(self) -> None:
        self._disconnect()
        self._writer.close()
        self._held.close()

    async def _take_in_order(self, batch: bytes) -> None:
        plain = asyncio.create_task(asyncio.to_thread(decompress, batch))
        async with self._in_order:
            storing = asyncio.to_thread(self._store, await plain)
            await asyncio.gather(self._pass_on(batch), storing)

    async def _pass_on(self, batch: bytes) -> None:
        if self._downstream and self._downstream.is_open:
            with ignoring(ConnectionError):  # The next host says so.
                await self._downstream.send(batch)

    def _missing(self) -> MissingObjects | None:
        self._writer.close()
        request = self._request
        choose = self.installation.plan if self.installation else iter
        try:
            sizes = self.store.missing(request["manifest"], choose)
        except RemoteError:  # The `put` is refused, and leaves nothing.
            self._held.close()
            if self.installation:
                self.installation.remove_store()
            raise
        if sizes and not self._claim():
            return None
        offsets = self.store.resume_offsets() if sizes else {}
        size = sum(size - offsets.get(digest, 0) for digest, size in sizes.items())
        self.store.require_room(size, request["when_full"])
        self._writer = ObjectWriter(self.store, sizes)
        named = {digest: offsets.get(digest, 0) for digest in itertools.islice(sizes, _MOST_NAMED)}
        return MissingObjects(offsets=named, size=size)

    def _claim(self) -> bool:
        """Of the hosts that share a disk, the first to create this file receives for all."""
        claim = self.store.directory / f"claim-{self._request['id']}"
        with ignoring(FileExistsError):
            claim.touch(exist_ok=self._has_claim)
            self._has_claim = True
            self._held.callback(claim.unlink, missing_ok=True)
        return self._has_claim

    def _store(self, batch: bytes) -> None:
        try:
            if batch and not self._error:
                self._writer.write(batch)
        except ChangedObjectError as error:
            entries = self.store.entries(self._request["manifest"])
            self._error = error
            with ignoring(OSError, StopIteration):  # It may be a part of the manifest itself.
                path = next(entry.path for entry in entries if entry.content == error.digest)
                self._error = ChangedObjectError(error.digest, path)
        except OSError as error:
            self._error = error

    def _disconnect(self) -> None:
        for connection in filter(None, [self._upstream, self._downstream]):
            connection.close()
