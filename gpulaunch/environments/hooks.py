"""The part of environments in a start. Most commands need not wait for what that imports."""

from __future__ import annotations

import os
import sys
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from gpulaunch.cluster import hooks
from gpulaunch.errors import OptionError, Problem

from .options import EnvironmentOptions
from .portable import PortablePython

if TYPE_CHECKING:
    from gpulaunch.cluster.lifecycle.preflight import LogIn, ProvidedPythons, StartSpec
    from gpulaunch.cluster.state.record import SyncSettings
    from gpulaunch.options import Options
    from gpulaunch.reporter import Reporter


class Hooks(hooks.Hooks):
    def __init__(self) -> None:
        self._portable = PortablePython()

    def choose_sync(self, options: Options, sync: SyncSettings) -> SyncSettings:
        options = options.of(EnvironmentOptions)
        requirements = options.requirements
        if requirements and not os.path.isfile(requirements):
            what = f"{requirements} is no file of this machine"
            raise OptionError(Problem("--requirements", what))
        python = None
        if requirements:
            python = sys.executable
        elif options.syncs_environment:
            from .project import choose_python

            python = choose_python(sync.directory or os.path.abspath("."))
        return replace(
            sync, python=python, requirements=requirements, cache_size=options.cache_size
        )

    def spare_python(self) -> PortablePython:
        return self._portable

    async def provide_pythons(
        self, spec: StartSpec, log_in: LogIn, reporter: Reporter
    ) -> ProvidedPythons | None:
        if not spec.sync.python:
            return None
        from .synced import EnvironmentSender

        with closing(EnvironmentSender(spec.sync, reporter)) as sender:
            return await sender.send(await log_in())
