"""What the Python API's functions share: reading their keywords, and reporting as a library."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from typing import Any, Literal, TypeVar

from gpulaunch.cluster.connection.cluster import ClusterConnection, open_cluster
from gpulaunch.errors import OptionError, Problem
from gpulaunch.options import Options, OptionSource, names_by_spelling, resolve, sources, taken_by
from gpulaunch.options.env import with_variables
from gpulaunch.terminal.console import Terminal

from .loop_thread import run_blocking

Words = object
"""What a keyword takes whose flag may be repeated: a text, number, path or job, or several."""

T = TypeVar("T")
Hosts = str | os.PathLike[str] | Iterable[str] | None
"""A hostfile, or its lines."""
OPTION_NAMES = set(names_by_spelling())
_INSTEAD = {
    "dry_run": "run `gpulaunch start --dry-run` in a shell",
    "detach": "gpulaunch.start() starts a cluster that outlives this program",
    "hosts": "`host` chooses among the hosts of a running cluster",
    "dask": "gpulaunch.run() starts a cluster without Dask for a job",
    "verbose": 'logging.basicConfig(); logging.getLogger("gpulaunch").setLevel("DEBUG")',
}


class LibraryReporter(Terminal):
    """Shows notices and questions, but no progress bars."""

    def progress(self, phase: str, done: int, total: int) -> None:
        pass

    def transfer(self, phase: str, done: int, total: int) -> None:
        pass


def read_words(given: Words) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [str(given)]
    return [str(each) for each in given]


def login_options(given: dict[str, Any], caller: str, command: str = "connect") -> Options:
    """Those for reaching a running cluster, and those of `command`. `config` names a file."""
    config = given.pop("config", None)
    refuse_other_options(given, caller, taken_by(command) - {"verbose"})
    layers = sources(OptionSource(given), config, LibraryReporter().note)
    if "env" in taken_by(command):
        layers = with_variables(layers, LibraryReporter().notice)
    return resolve(layers)


def start_layers(hosts: Hosts, given: dict[str, Any], caller: str) -> list[OptionSource]:
    """All that is said of a new cluster. `hosts` is a hostfile, its lines, or None."""
    config = given.pop("config", None)
    if isinstance(hosts, str | os.PathLike):
        given["hostfile"] = hosts
    elif hosts is not None:
        given["hosts"] = list(hosts)
    refuse_other_options(given, caller, taken_by(caller) - {"verbose", "dry_run"})
    return sources(OptionSource(given), config, LibraryReporter().note)


def on_cluster(
    work: Callable[[ClusterConnection], Awaitable[T]],
    options: Options,
    need: Literal["running", "current", "stored"] = "running",
) -> T:
    """Open the cluster, do the work on it, and wait for that."""

    async def opened() -> T:
        async with open_cluster(options, LibraryReporter(), need) as cluster:
            return await work(cluster)

    return run_blocking(opened())


def refuse_other_options(given: Mapping[str, Any], caller: str, taken: Set[str]) -> None:
    """Raises OptionError for options that differ from their defaults, but are not `taken`."""
    what = f"is not an option of {caller}()"
    fix = "give it when the cluster is started"
    others = sorted(given.keys() & OPTION_NAMES - taken)
    refused = [key for key in others if resolve([OptionSource({key: given[key]})]) != resolve([])]
    if refused:
        raise OptionError(*(Problem(key, what, _INSTEAD.get(key, fix)) for key in refused))
