"""The gateway's answers to `FileCalls`. The work runs in threads, so that heartbeats go on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from pathlib import Path

from ...base.debug import ignoring
from ...cluster.host.probe.network import addresses
from .. import messages as f
from . import cleaning, outputs, project
from .direct import DirectConnection, Listener
from .manifest import digest_of_file
from .receiver import Receiver


class FileService:
    """One transfer runs at a time."""

    def __init__(self) -> None:
        self._receiver: Receiver | None = None
        self._listener: Listener | None = None

    async def projects_directory(self, workdir: str | None) -> str:
        return str(project.projects_path(workdir))

    async def create_project(self, directory: str) -> None:
        await asyncio.to_thread(project.create_project, Path(directory))

    async def shared_names(self, directory: str) -> list[str]:
        return await asyncio.to_thread(project.shared_names, Path(directory))

    # A transfer

    async def begin_transfer(self, request: f.TransferRequest) -> f.MissingObjects | None:
        await self.end_transfer()
        self._receiver = Receiver(request)
        await asyncio.to_thread(self._receiver.open)
        return await self._receiver.missing()

    async def missing_objects(self) -> f.MissingObjects | None:
        self._stop_listening()
        return await self._transfer.missing()

    async def listen(self, keys: dict[str, bytes], ports: list[int]) -> f.DirectAddress:
        self._stop_listening()
        listener = self._listener = Listener(keys, ports)
        own = [each for each in addresses() if each["interface"] != "lo"]
        return f.DirectAddress(addresses=own, port=listener.port, token=listener.token)

    async def pass_on_to(self, keys: dict[str, bytes], address: f.DirectAddress) -> bool:
        return await self._transfer.pass_on_to(keys, address)

    async def receive_directly(self) -> bool:
        return await self._transfer.receive(self._connection)

    async def take_batch(self, batch: bytes) -> None:
        await self._transfer.take(batch)

    async def install_put(self) -> f.PutReport:
        installation = self._transfer.installation
        assert installation
        report = await asyncio.to_thread(installation.install)
        await self.end_transfer()
        await asyncio.to_thread(installation.remove_store)
        return report

    async def end_transfer(self) -> None:
        self._stop_listening()
        if self._receiver:
            self._receiver.close()
        self._receiver = None

    # `get` and `clean`

    async def find_writers(
        self, workdir: str, jobs_directory: str, paths: list[str]
    ) -> list[f.Writers]:
        return await asyncio.to_thread(outputs.find_writers, workdir, jobs_directory, paths)

    async def find_outputs(self, places: list[f.Place]) -> list[f.Outputs]:
        return await asyncio.to_thread(list[f.Outputs], map(outputs.find_outputs, places))

    async def hash_files(self, paths: list[str]) -> list[str | None]:
        return await asyncio.to_thread(outputs.read_each, digest_of_file, paths)

    async def modification_times(self, paths: list[str]) -> list[int | None]:
        return await asyncio.to_thread(outputs.modification_times, paths)

    def read_files(self, paths: list[str]) -> AsyncGenerator[bytes, None]:
        return outputs.read_files(paths)

    async def send_directly(self, paths: list[str]) -> None:
        with closing(self._connection) as connection, ignoring(ConnectionError):
            async with aclosing(outputs.read_files(paths)) as batches:
                async for batch in batches:
                    await connection.send(batch)
            await connection.send(b"")

    async def note_fetched(self, places: list[tuple[f.Place, int]]) -> None:
        for place, listed_at in places:
            await asyncio.to_thread(outputs.note_fetched, place, listed_at)

    async def list_kept(self, request: f.CleanRequest) -> list[f.KeptItem]:
        return await asyncio.to_thread(cleaning.list_kept, request)

    async def remove_kept(self, request: f.CleanRequest, items: list[f.KeptItem]) -> list[str]:
        return await asyncio.to_thread(cleaning.remove_kept, request, items)

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    @property
    def _connection(self) -> DirectConnection:
        assert self._listener and self._listener.connection, "nobody has connected"
        return self._listener.connection

    @property
    def _transfer(self) -> Receiver:
        assert self._receiver, "no transfer has begun"
        return self._receiver
