"""Sending hosts the objects of a manifest that they lack.

The hosts form a chain. Only the first is sent anything from here, and each passes it on to the
next as it arrives, so this machine's uplink carries it once. Much goes to the first over a direct
connection too, if it can, and otherwise through SSH.
"""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

from gpulaunch.base import timeouts
from gpulaunch.base.debug import ignoring
from gpulaunch.base.interface import Interface
from gpulaunch.base.run_id import RunId
from gpulaunch.base.waiting import together
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.pool import gather_by_host
from gpulaunch.cluster.plan.connectivity import is_on_interface
from gpulaunch.cluster.state.certificates import make_keys
from gpulaunch.cluster.state.record import SyncSettings
from gpulaunch.errors import Error, HostError, InputError, Problem, fold_names, host_problem
from gpulaunch.reporter import Reporter

from .calls import CODE, FILES, CodeCalls, FileCalls
from .host import batches, direct
from .host.direct import DirectConnection
from .messages import DirectAddress, MissingObjects, PutTarget, TransferRequest
from .tree.manifest import Manifest

_CONTROLLER_TO_HOST_TIMEOUT = 1.0
"""After this, files go through SSH. On a link that slow, it loses little."""
T = TypeVar("T")

_WORTH_A_CHAIN = 2**20
"""Bytes for all hosts together. Fewer arrive sooner than a chain is set up."""
_WORTH_A_CONNECTION = 64 * 2**20
"""Bytes for one host. For fewer, SSH is done before a firewall has shown itself."""
_BATCHES_UNDER_WAY = 8
_CHAINS_AT_ONCE = 2
_NAMES_AT_ONCE = 200_000
"""In the answers of all hosts that are being asked what they lack."""
_MOST_BROKEN_ROUNDS = 2


@dataclass(frozen=True)
class Destination:
    """A store on a host."""

    connection: HostConnection
    store: str | PutTarget
    when_full: str
    """The advice for a full disk."""

    @cached_property
    def calls(self) -> FileCalls:
        return files_on(self.connection)


def patient_client(connection: HostConnection, calls: Interface[T], run: RunId | None = None) -> T:
    """A client whose calls take as long as their files do, but fail soon if the host is silent."""
    return calls.client(_PatientChannel(connection, calls, run))


def files_on(connection: HostConnection) -> FileCalls:
    return patient_client(connection, FILES)


def code_on(connection: HostConnection, run: RunId) -> CodeCalls:
    return patient_client(connection, CODE, run)


class _PatientChannel:
    def __init__(
        self, connection: HostConnection, calls: Interface[Any], run: RunId | None
    ) -> None:
        self._connection = connection
        self._client = connection.client(calls, timeouts.FILE_WORK, run)

    async def call(self, op: str, /, **arguments: Any) -> Any:
        return await self._connection.call_with_heartbeat(getattr(self._client, op)(**arguments))

    def stream(self, op: str, /, **arguments: Any) -> Any:
        return getattr(self._client, op)(**arguments)


@contextmanager
def reading_files() -> Iterator[None]:
    """A file of this machine that cannot be read becomes an InputError."""
    try:
        yield
    except OSError as error:
        what = f"cannot be read: {error.strerror}"
        raise InputError(Problem(os.fsdecode(error.filename or ""), what)) from None


async def connect_directly(
    calls: FileCalls, settings: SyncSettings, size: int
) -> DirectConnection | None:
    """A connection for that many bytes, if it is worth the try and the host can be reached."""
    if size < _WORTH_A_CONNECTION:
        return None
    keys = make_keys("transfer")
    address = await _listen(calls, keys, settings)
    return await direct.connect(keys, address, _CONTROLLER_TO_HOST_TIMEOUT)


async def _listen(
    calls: FileCalls, keys: dict[str, bytes], settings: SyncSettings
) -> DirectAddress:
    address = await calls.listen(keys, settings.relay_ports)
    if settings.interface:
        chosen = [a for a in address["addresses"] if is_on_interface(a, settings.interface)]
        address["addresses"] = chosen or address["addresses"]
    return address


async def _pack(files: Iterable[batches.Outgoing]) -> AsyncGenerator[batches.Batch, None]:
    with reading_files():
        async with aclosing(batches.pack(files)) as packed:
            async for batch in packed:
                yield batch


@dataclass
class Transfer:
    """It goes in rounds: the manifest's root, its parts, the files, and whatever did not arrive."""

    manifest: Manifest
    destinations: Mapping[str, Destination]
    settings: SyncSettings
    reporter: Reporter
    phase: str
    sent: int = 0
    """The bytes that have left this machine."""
    _failures: dict[str, Error] = field(default_factory=dict)
    _missing: dict[str, MissingObjects | None] = field(default_factory=dict)
    _broken_links: set[tuple[str, str]] = field(default_factory=set)
    _ssh_only: set[str] = field(default_factory=set)
    """The hosts to which a direct connection from here has failed."""
    _broken_rounds: int = 0
    _stuck_rounds: int = 0
    _done: int = 0
    _total: int = 0

    async def run(self) -> dict[str, Error]:
        """Returns the hosts that have failed. The others keep the objects until `end_transfer`."""
        waiting = list(self.destinations)
        while waiting:  # Again for those that relied on a failed host with the same disk.
            await self._ask(waiting, os.urandom(8).hex())
            while needy := {k: v for k, v in self._missing.items() if v and v["offsets"]}:
                await self._round(needy)
                await self._ask([k for k, v in self._missing.items() if not v or v["offsets"]])
                self._fail_the_stuck(needy)
            waiting = [label for label, missing in self._missing.items() if missing is None]
        if self._total > _WORTH_A_CHAIN and not self._failures:
            self.reporter.transfer(self.phase, self._total, self._total)
        return self._failures

    async def _ask(self, labels: list[str], new_id: str | None = None) -> None:
        turn = asyncio.Semaphore(max(2, _NAMES_AT_ONCE // (self.manifest.files + 1)))
        distinct: list[MissingObjects | None] = []

        async def ask(label: str) -> None:
            to = self.destinations[label]
            async with turn:
                if new_id:
                    request = TransferRequest(
                        id=new_id,
                        manifest=self.manifest.digest,
                        store=to.store,
                        when_full=to.when_full,
                    )
                    answer = await to.calls.begin_transfer(request)
                else:
                    answer = await to.calls.missing_objects()
            if answer not in distinct:  # Most hosts lack the same, and memory holds that once.
                distinct.append(answer)
            self._missing[label] = distinct[distinct.index(answer)]

        await self._for_each({label: ask(label) for label in labels})

    async def _round(self, needy: dict[str, MissingObjects]) -> None:
        labels = [label for label in self.destinations if label in needy]
        is_large = sum(each["size"] for each in needy.values()) > _WORTH_A_CHAIN
        chains = await self._link(labels) if is_large else [[label] for label in labels]
        self._total = self._done + sum(max(needy[k]["size"] for k in chain) for chain in chains)
        turn = asyncio.Semaphore(_CHAINS_AT_ONCE if is_large else len(chains))

        async def send(chain: list[str]) -> None:
            offsets: dict[str, int] = {}
            for each in {id(needy[label]): needy[label] for label in chain}.values():
                offsets |= {k: min(v, offsets.get(k, v)) for k, v in each["offsets"].items()}
            async with turn:
                await self._send_along(chain, offsets, needy[chain[0]]["size"])

        await gather_by_host({chain[0]: send(chain) for chain in chains})

    async def _link(self, labels: list[str]) -> list[list[str]]:
        """Connect each host to the next. Where that fails, another chain begins."""
        pairs = [pair for pair in pairwise(labels) if pair not in self._broken_links]
        linked: set[str] = set()

        async def link(sender: str, receiver: str) -> None:
            address = await _listen(self._on(receiver), self._keys, self.settings)
            if await self._on(sender).pass_on_to(self._keys, address):
                linked.add(receiver)

        if self._broken_rounds < _MOST_BROKEN_ROUNDS:
            await gather_by_host({receiver: link(sender, receiver) for sender, receiver in pairs})
            broken = [pair for pair in pairs if pair[1] not in linked]
            if broken:
                self._broken_links.update(broken)
                self._note_own_copies(
                    [receiver for _, receiver in broken], "cannot be reached from"
                )
        chains: list[list[str]] = []
        for label in labels:
            if label in linked:
                chains[-1].append(label)
            else:
                chains.append([label])
        return chains

    async def _send_along(self, chain: list[str], offsets: dict[str, int], size: int) -> None:
        head, *others = chain
        broken: list[str] = []

        async def receive(label: str) -> None:
            if not await self._on(label).receive_directly():
                broken.append(label)

        receiving = asyncio.create_task(self._for_each({k: receive(k) for k in others}))
        try:
            await self._for_each({head: self._feed(head, offsets, size, bool(others))})
            if head not in self._failures:
                await receiving
        finally:
            receiving.cancel()
        if broken and not self._failures.keys() & set(chain):
            self._broken_rounds += 1
            if self._broken_rounds == _MOST_BROKEN_ROUNDS:
                self._note_own_copies(others, "keeps losing its connection to")

    async def _feed(self, label: str, offsets: dict[str, int], size: int, has_next: bool) -> None:
        """Send to the first host of a chain."""
        calls = self._on(label)
        connection = None
        if label not in self._ssh_only:
            connection = await connect_directly(calls, self.settings, size)
        if not connection:
            if size >= _WORTH_A_CONNECTION:
                self._ssh_only.add(label)
            await self._send_batches(offsets, calls.take_batch, _BATCHES_UNDER_WAY)
            if has_next:
                await calls.take_batch(b"")
            return

        async def send() -> None:
            with ignoring(ConnectionError):  # The host says what has become of the round.
                await self._send_batches(offsets, connection.send, 1)
                await connection.send(b"")

        with closing(connection):
            _, is_whole = await together(send(), calls.receive_directly())
        if not is_whole:
            self._ssh_only.add(label)

    async def _send_batches(
        self, offsets: dict[str, int], deliver: Callable[[bytes], Awaitable[None]], at_once: int
    ) -> None:
        under_way = deque[asyncio.Task[None]]()

        async def send(batch: batches.Batch) -> None:
            await deliver(batch.data)
            self.sent += len(batch.data)
            self._done += batch.content_size
            if self._total > _WORTH_A_CHAIN:
                self.reporter.transfer(self.phase, min(self._done, self._total - 1), self._total)

        try:
            async with aclosing(_pack(self.manifest.objects(offsets))) as packed:
                async for batch in packed:
                    under_way.append(asyncio.create_task(send(batch)))
                    if len(under_way) >= at_once:
                        await under_way.popleft()
            await asyncio.gather(*under_way)
        finally:
            for each in under_way:
                each.cancel()
            await asyncio.gather(*under_way, return_exceptions=True)

    def _fail_the_stuck(self, before: dict[str, MissingObjects]) -> None:
        """A round that failed nowhere and brought nothing would be repeated for ever."""
        unchanged = [label for label in before if self._missing.get(label) == before[label]]
        self._stuck_rounds = self._stuck_rounds + 1 if len(unchanged) == len(before) else 0
        if self._stuck_rounds <= _MOST_BROKEN_ROUNDS:
            return
        for label in unchanged:
            what = "its disk does not keep what is sent to it"
            self._failures[label] = HostError(host_problem(label, what, "check that disk"))
            del self._missing[label]

    def _note_own_copies(self, labels: list[str], why: str) -> None:
        what = f"{why} the host before it, so it is sent a copy of its own, which takes longer"
        fix = "open a range of ports between the hosts, and name it with --worker-port"
        self.reporter.notice(Problem(fold_names(labels), what, fix))

    async def _for_each(self, work: Mapping[str, Awaitable[None]]) -> None:
        _, failures = await gather_by_host(work)
        self._failures |= failures
        for label in failures:
            self._missing.pop(label, None)

    def _on(self, label: str) -> FileCalls:
        return self.destinations[label].calls

    @cached_property
    def _keys(self) -> dict[str, bytes]:
        return make_keys("transfer")
