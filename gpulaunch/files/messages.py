"""What the calls about code and files carry."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..cluster.facts import Address

INCOMING = ".gpulaunch-incoming"
"""How the name begins of the store in which files arrive during a `put`. Each account has one."""
OWN_FOLDER = ".gpulaunch"
"""Beside what `get` has fetched. It is never sent."""
MOST_FILES = 250_000
"""In one `put`, and from one host in one `get`."""


class PutTarget(TypedDict):
    """A plain directory of a host, into which files are put."""

    directory: str
    """It may be relative to the home directory, or begin with `~`."""
    names: list[str]
    removes: bool
    """Whether what an earlier `put` left below the names goes, if this one lacks it."""
    overwrite: bool
    users: str | None
    """In words, who may be reading the files."""


class TransferRequest(TypedDict):
    id: str
    manifest: str
    store: str | PutTarget
    when_full: str
    """The advice for a full disk."""


class MissingObjects(TypedDict):
    offsets: dict[str, int]
    """By digest, where to begin. It may name only the first of very many."""
    size: int
    """Of all of them."""


class DirectAddress(TypedDict):
    """Where a host listens for a direct connection."""

    addresses: list[Address]
    port: int
    token: str


class PutReport(TypedDict):
    directory: str
    replaced: int
    removed: int
    kept: list[str]
    """Some of the host's own files among those that were put."""


class PutLayer(TypedDict):
    """What one `put` has sent into a project, for one of its paths."""

    name: str
    manifest: str
    hosts: list[str] | None
    """None for all, also those that are added later."""
    time: float


PutListing = dict[str, list[PutLayer]]
"""By path in the project. A later layer takes the place of its part of the earlier ones."""
StoreName = Literal["code", "put"]


class Writers(TypedDict):
    """Who has written to one path of a project, each with a time, or 0 for empty directories."""

    jobs: list[tuple[int, int]]
    directories: list[tuple[str, int]]
    """The workers', and that of an earlier release."""


class Place(TypedDict):
    """A path below a directory of a host."""

    directory: str
    path: str
    is_checkout: bool
    """Whether the directory is in a project, and so may hold our copies, which do not count."""


class HostFile(TypedDict):
    """A file, link or empty directory at a place."""

    name: str
    """Relative to the place's path, and empty for that path itself."""
    source: str
    mode: int
    size: int
    modified: int
    identity: str
    """The same on all hosts that see this very file on a shared disk."""
    target: str | None
    is_readable: bool
    origin: str | None
    """Where the job has received it from, if it has not written it."""


class Outputs(TypedDict):
    files: list[HostFile]
    folder_modes: dict[str, int]
    """Of all directories above them."""
    time: int
    """When the host began to list them."""


KeptKind = Literal["environment", "python", "transfer", "code", "put", "results", "logs"]
KeptState = Literal["unused", "in use", "recent", "kept", "another project's"]


class CleanRequest(TypedDict):
    """The places to look in besides the default ones, and what may go."""

    label: str
    cache_directories: list[str]
    workdirs: list[str]
    put_directories: list[str]
    log_directories: list[str]
    project: str
    """The name of the user's present project's directory."""
    cluster: str | None
    """The name whose logs count as that project's, where they belong to none."""
    results: bool
    all_projects: bool
    older_than: float | None


class KeptItem(TypedDict):
    kind: KeptKind
    path: str
    size: int
    state: KeptState
    """Only what is unused is removed."""
    unfetched: list[str]
    """Of unused results, the first files that were never fetched."""
