"""The options of `environments`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gpulaunch.errors import Problem
from gpulaunch.files.options import FileOptions
from gpulaunch.options import values as read
from gpulaunch.options.declaration import Section, flag
from gpulaunch.options.table import Options

_sync = Section("Sync")


# fmt: off
@dataclass(frozen=True)
class EnvironmentOptions(Options):
    """Which Python environment the hosts are sent."""

    sync_env: bool | None = _sync.switch(
        "Give the hosts the Python environment that is active here, with its interpreter.")
    requirements: str | None = _sync.value(
        "FILE", read.local_path,
        "Give the hosts the packages of a requirements file or pyproject.toml, built for them.")
    cache_size: int = _sync.value(
        "SIZE", read.byte_count, "Beyond this, a host drops environments that are not in use.",
        "50GB")
    # fmt: on

    @property
    def syncs_environment(self) -> bool:
        if self.requirements:
            return True
        return self.of(FileOptions).sync if self.sync_env is None else self.sync_env

    def contradictions(self) -> Iterator[Problem]:
        yield from super().contradictions()
        if self.sync_env and self.requirements:
            what = "builds an environment, and --sync-env would copy the one that is active here"
            yield Problem("--requirements", what, "leave one of them out")
        if self.syncs_environment and self.conda_env:
            what = "activates an environment of the hosts, but they are to be sent one"
            yield Problem("--conda-env", what, "activate it here, and leave this option out")
        defaults = EnvironmentOptions()
        for name in ("cache_directory", "cache_size"):
            if not self.syncs_environment and getattr(self, name) != getattr(defaults, name):
                yield Problem(flag(name), "is for environments that are sent", "add --sync-env")
