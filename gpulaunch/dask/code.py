"""Has the clients of a synced cluster introduce themselves, and sends their code for them.

A plain `Client()` may be in a Python without gpulaunch, so it runs this module as a program.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
from functools import partial

from gpulaunch.cluster.api.options import LibraryReporter, login_options
from gpulaunch.cluster.connection.cluster import open_cluster
from gpulaunch.cluster.host import rundir
from gpulaunch.cluster.state.record import Record
from gpulaunch.errors import Error, Problem, StateError
from gpulaunch.options import Options

from .host.hook import _gpulaunch_dask_client as hook


def introduce_clients(record: Record, address: str, options: Options) -> None:
    """For the clients of this process."""
    code = None
    if record.sync.directory:
        code = hook.Code(
            directory=_directory_here(record),
            send=partial(_send_code, options),
            error=lambda what, fix: StateError(Problem("", what, fix)),
        )
    hook.introduce_clients(address, code)


def client_variables(record: Record, address: str, run_directory: str = "") -> dict[str, str]:
    """For a plain `Client()` here, or on the host that has this run directory."""
    if not record.sync.directory:
        return {hook.VARIABLE: ""} if os.environ.get(hook.VARIABLE) else {}
    settings: dict[str, object] = {"address": address}
    path = hook.__file__
    if run_directory:
        path = os.path.join(run_directory, rundir.PACKAGE, *hook.__name__.split(".")[1:]) + ".py"
    else:
        settings["directory"] = _directory_here(record)
        settings["send_code"] = [sys.executable, "-P", "-m", "gpulaunch.dask.code", record.name]
    return {
        hook.VARIABLE: json.dumps(settings),
        "DASK_DISTRIBUTED__CLIENT__PRELOAD": repr([path]),
        # Or each client would say three times that it loads a preload.
        "DASK_LOGGING": repr({"distributed.preloading": "warning", "distributed.utils": "warning"}),
    }


def _directory_here(record: Record) -> str:
    return "" if record.sync.elsewhere else record.sync.directory or ""


def _send_code(options: Options, workers_snapshot: str) -> str:
    """Send what has changed here. Returns the synced directory's snapshot, if that is here."""
    from gpulaunch.environments.update import update_if_changed  # Few commands need these.
    from gpulaunch.files.code import current_snapshot, update_master

    async def send() -> str:
        async with open_cluster(options, LibraryReporter(), "stored") as cluster:
            await update_if_changed(cluster)
            snapshot = await current_snapshot(cluster.record.sync, cluster.reporter)
            if snapshot and snapshot.manifest.digest != workers_snapshot:
                snapshot = await update_master(cluster)
            return snapshot.manifest.digest if snapshot else ""

    return asyncio.run(send())


if __name__ == "__main__":
    try:
        print(_send_code(login_options({"name": sys.argv[1]}, "connect"), sys.argv[2]))
    except Error as error:
        LibraryReporter().error(error)
        sys.exit(error.exit_status)
