"""The calls about files. `base.interface` says how to read them."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Protocol

from ..base.interface import Interface
from . import messages as f


class FileCalls(Protocol):
    """What a controller asks a gateway about code and files."""

    async def projects_directory(self, workdir: str | None) -> str:
        """Where the host keeps synced directories."""

    async def begin_transfer(self, request: f.TransferRequest) -> f.MissingObjects | None:
        """None if another host of this transfer receives for the same disk."""

    async def missing_objects(self) -> f.MissingObjects | None: ...
    async def listen(self, keys: dict[str, bytes], ports: list[int]) -> f.DirectAddress:
        """Wait for one direct connection, in place of any earlier one."""

    async def pass_on_to(self, keys: dict[str, bytes], address: f.DirectAddress) -> bool:
        """If this succeeds, the host passes this round's batches on to that one."""

    async def receive_directly(self) -> bool:
        """Take a round's batches from the direct connection. False if that breaks off."""

    async def take_batch(self, batch: bytes) -> None:
        """An empty one ends the round."""

    async def end_transfer(self) -> None: ...

    async def create_project(self, directory: str) -> None: ...
    async def shared_names(self, directory: str) -> list[str]:
        """On the master, the shared directories of that project."""

    async def install_put(self) -> f.PutReport:
        """Finish a transfer into a `PutTarget`."""

    async def find_writers(
        self, workdir: str, jobs_directory: str, paths: list[str]
    ) -> list[f.Writers]: ...
    async def find_outputs(self, places: list[f.Place]) -> list[f.Outputs]: ...
    async def note_fetched(self, places: list[tuple[f.Place, int]]) -> None:
        """Each comes with the time of its `Outputs`."""

    async def hash_files(self, paths: list[str]) -> list[str | None]:
        """None for a file that has gone."""

    async def modification_times(self, paths: list[str]) -> list[int | None]:
        """In nanoseconds. None for a file that has gone."""

    def read_files(self, paths: list[str]) -> AsyncGenerator[bytes, None]:
        """Batches, whose keys are the paths' positions. A file that has gone is skipped."""

    async def send_directly(self, paths: list[str]) -> None:
        """As `read_files`, over the direct connection."""

    async def list_kept(self, request: f.CleanRequest) -> list[f.KeptItem]: ...
    async def remove_kept(self, request: f.CleanRequest, items: list[f.KeptItem]) -> list[str]:
        """Returns the paths of those that stay, since they are in use by now."""


class CodeCalls(Protocol):
    """What a controller asks of an agent whose code is synced."""

    async def update_code(self, snapshot: str) -> list[str]:
        """Make it the cluster's. Returns the paths that stay as the user's code wrote them."""

    async def change_put_data(self, add: list[f.PutLayer], forget: list[str]) -> None:
        """On the master: change what jobs get from now on."""

    async def update_put_data(self) -> list[str]:
        """Have all that the master lists. Returns the paths of which this host has a later put."""


class JobFileCalls(Protocol):
    """How an agent gets what a job has written on a host. The master passes these calls on."""

    async def list_written(self, host: str, place: f.Place, with_received: bool) -> f.Outputs: ...
    def read_written(self, host: str, paths: list[str]) -> AsyncGenerator[bytes, None]:
        """As `FileCalls.read_files`."""


class CodeSourceCalls(JobFileCalls, Protocol):
    """What the other agents ask the master's about the project."""

    async def put_listing(self, job: int | None) -> f.PutListing:
        """What that job began with, or else the latest."""

    def read_objects(
        self, store: f.StoreName, digests: list[str]
    ) -> AsyncGenerator[bytes, None]: ...


FILES: Interface[FileCalls] = Interface(FileCalls)
CODE: Interface[CodeCalls] = Interface(CodeCalls)
JOB_FILES: Interface[JobFileCalls] = Interface(JobFileCalls)
CODE_SOURCE: Interface[CodeSourceCalls] = Interface(CodeSourceCalls)
