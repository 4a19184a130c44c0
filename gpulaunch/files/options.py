"""The options of `files`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from gpulaunch.errors import OptionError, Problem
from gpulaunch.options import values as read
from gpulaunch.options.declaration import Section
from gpulaunch.options.table import Options

_sync = Section("Sync")
_environment = Section("Environment")


# fmt: off
@dataclass(frozen=True)
class FileOptions(Options):
    """Which of this machine's files the hosts get."""

    sync: bool = _sync.switch(
        "Send the hosts your environment and this directory: --sync-env --sync-dir .", False)
    sync_dir: str | None = _sync.value(
        "DIR", read.local_path, "A copy of DIR is the working directory on every host.")
    upload: list[str] = _environment.value(
        "PATH", read.each(read.local_path),
        "Make a file, package or folder importable on the hosts; 64 MiB in all.", list,
        repeatable=True)
    # fmt: on

    def synced_directory(self) -> str | None:
        """Raises OptionError."""
        if self.sync_dir and not os.path.isdir(self.sync_dir):
            what = f"{self.sync_dir} is no directory of this machine"
            raise OptionError(Problem("--sync-dir", what))
        if self.sync_dir or not self.sync:
            return self.sync_dir
        directory = os.path.abspath(".")
        if Path.home().resolve().is_relative_to(directory):
            what = f"would send {directory}, with your SSH keys and all else in your home"
            fix = "run it in your project's directory, or name that with --sync-dir"
            raise OptionError(Problem("--sync", what, fix))
        return directory
