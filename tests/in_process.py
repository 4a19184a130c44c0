"""An agent's parts inside the test's own process, for the unit tests."""

import contextlib
import os

from gpulaunch.base.run_id import RunId
from gpulaunch.base.waiting import Signal, until
from gpulaunch.cluster.host import sweep
from gpulaunch.cluster.host.agent.launcher import Launcher
from gpulaunch.cluster.host.agent.run_directory import RunDirectory
from gpulaunch.cluster.host.agent.supervisor import Supervisor
from gpulaunch.cluster.host.logs.writer import Log

PATIENCE = 60


@contextlib.contextmanager
def new_supervisor(folder):
    """It starts real processes in the folder, and none may be left at the end."""
    (folder / "run").mkdir(0o700)
    directory = RunDirectory(RunId("unit", os.urandom(4).hex()), folder / "run", {})
    python = {"executable": "/workload/bin/python", "env": {"WRAPPED": "yes"}}
    warmup = {"defaults": {}, "env": {}, "worker_env": {}, "preloader": "", "imports": None}
    launcher = Launcher(directory, Log("agent", folder / "logs"), python, warmup)
    timeouts = {"start_timeout": PATIENCE, "silence_timeout": PATIENCE}
    launcher.assign({"host": "a", "workdir": str(folder), **timeouts})
    supervisor = Supervisor(launcher, Signal())
    yield supervisor
    for process in supervisor.processes:
        process.task.cancel()
    assert sweep.end_run(directory.run, 0) == []


async def wait_for(condition):
    assert await until(condition, PATIENCE)
