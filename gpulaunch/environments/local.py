"""A Python environment of this machine, as its own interpreter describes it."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from gpulaunch.errors import OptionError, Problem

from .messages import INSPECTION_TIMEOUT


class ImportedModule(TypedDict):
    """Where an import hook, or a link, leads for one module."""

    file: str | None
    """None for a namespace package."""
    folders: list[str] | None
    """None unless it is a package."""
    comes_last: bool
    """Whether a module of that name on the path is preferred."""


class Imports(TypedDict):
    """What a Python imports from outside its standard library and its folders of packages."""

    roots: list[str]
    """The other folders of its path."""
    modules: dict[str, ImportedModule]
    hooks: list[str]
    """The modules that hold the import hooks."""


@dataclass(frozen=True)
class LocalEnvironment:
    """A venv, a conda environment, or a Python with packages of its own."""

    python: str
    version: list[int]
    prefix: str
    base_prefix: str
    base_python: str
    """The real executable, to which a venv's only leads."""
    library: str
    """The directory of the standard library."""
    headers: str
    multiarch: str
    certificates: str
    """Where its OpenSSL looks for the authorities that it trusts."""
    sites: list[str]
    """The directories of packages, in the order in which they are searched."""
    scripts: list[str]
    imports: Imports

    @classmethod
    def of(cls, python: str, packages: str | None = None) -> LocalEnvironment:
        """With `packages`, as if that folder held its only ones. Raises OptionError."""
        script = Path(__file__).with_name("describe.py").read_text()
        command = [python, "-E", "-c", script]
        if packages:
            command = [python, "-S", *command[1:], packages]
        # An editable install may rebuild itself when it is asked, with tools of its environment.
        path = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
        fix = "activate an environment whose Python works"
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env={**os.environ, "PATH": path},
                errors="replace",
                timeout=INSPECTION_TIMEOUT,
            )
        except OSError as error:
            raise OptionError(Problem(python, f"cannot be run: {error.strerror}", fix)) from None
        except subprocess.TimeoutExpired:
            what = f"has not described itself within {INSPECTION_TIMEOUT:.0f} s"
            fix = "if an editable install is rebuilding itself, import it once, and try again"
            raise OptionError(Problem(python, what, fix)) from None
        if done.returncode or not done.stdout:
            evidence = tuple(done.stderr.splitlines()[-8:])
            raise OptionError(Problem(python, "cannot describe itself", fix, evidence))
        return cls(**json.loads(done.stdout.splitlines()[-1]))

    @property
    def is_venv(self) -> bool:
        return self.prefix != self.base_prefix

    @property
    def is_conda(self) -> bool:
        return os.path.isdir(f"{self.prefix}/conda-meta")
