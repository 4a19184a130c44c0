"""The shell script with which a login finds its Python."""

from __future__ import annotations

import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Protocol

from gpulaunch.cluster.hooks import all_hooks
from gpulaunch.cluster.state.record import SyncSettings
from gpulaunch.hostfile import Host
from gpulaunch.options import Options


class SparePython(Protocol):
    """A Python for the agent on a host that has none."""

    @property
    def name(self) -> str:
        """It differs whenever the content does."""

    def pack(self, label: str, architecture: str, glibc: str, free_bytes: int) -> bytes:
        """A gzipped tar archive. Raises HostError if it cannot run there, or does not fit."""


@dataclass(frozen=True)
class PythonLookup:
    """How a login gets from `/bin/sh` to the agent's Python."""

    python: str | None = None
    """The user's choice."""
    likely_python: str = ""
    """Taken if it exists there and the user chose none."""
    setup: str | None = None
    conda_env: str | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    needs_packages: bool = True
    """False skips site-packages, which a gateway needs only to probe."""
    cache_directory: str | None = None
    archive: SparePython | None = None

    def script(self, program: str, setup_tag: int | None) -> bytes:
        """Shell code that ends by running `program`. What the setup starts gets the tag."""
        given = {
            "setup": self.setup,
            "tag": str(setup_tag or ""),
            "conda_env": self.conda_env,
            "python": self.python,
            "likely_python": self.likely_python,
            "flags": None if self.needs_packages else "-S",
            "program": program,
            "cache": self.cache_directory,
            "portable": self.archive and self.archive.name,
        }
        lines = [f"_gl_{key}={shlex.quote(value or '')}" for key, value in given.items()]
        exports = [f"export {key}={shlex.quote(value)}" for key, value in self.env.items()]
        lines.append(f"_gl_export() {{ {' && '.join(exports) or ':'}; }}")
        if self.archive:
            lines.append(_shell_code("receive_python.sh"))
        body = "\n".join([*lines, _shell_code("find_python.sh")])
        if self.setup or self.conda_env:
            # `module` is a function that the login profile defines, and activation wants bash.
            login = "-l" if self.setup else ""
            run = shlex.quote('_gl_script=$_GPULAUNCH; unset _GPULAUNCH; eval "$_gl_script"')
            body = f"export _GPULAUNCH={shlex.quote(body)}\n"
            body += f'exec "$(command -v bash || echo sh)" {login} -c {run}'
        # One compound command, so the shell has read all of it before anything runs.
        return os.fsencode(f"{{\n{body}\n}} 9<&0 </dev/null\n")


def spare_python(sync: SyncSettings) -> SparePython | None:
    """Only a cluster that is sent its environment may have hosts without Python."""
    if not sync.python:
        return None
    return next(filter(None, (hooks.spare_python() for hooks in all_hooks())), None)


def lookup_for_start(
    options: Options, sync: SyncSettings, likely_python: str, host: Host
) -> PythonLookup:
    """With --python, --conda-env and --setup. `likely_python` is the starting controller's."""
    return PythonLookup(
        python=host.python or options.python,
        likely_python=likely_python,
        setup=options.setup,
        conda_env=options.conda_env,
        env=options.env,
        cache_directory=options.cache_directory,
        archive=spare_python(sync),
    )


def lookup_without_record(options: Options, host: Host) -> PythonLookup:
    """Any Python that can run a gateway, on a host that only a hostfile has named."""
    return PythonLookup(
        python=host.python or options.python,
        likely_python=sys.executable,
        needs_packages=False,
        cache_directory=options.cache_directory,
    )


@cache
def _shell_code(name: str) -> str:
    """Without comments and indentation, since every login is sent it."""
    return re.sub(r"(?m)^ *(#.*)?\n|^ +", "", Path(__file__).with_name(name).read_text())
