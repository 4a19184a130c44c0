"""The run directory's `__main__`: `python DIRECTORY ROLE CLUSTER FD`."""

from __future__ import annotations

import gc
import os
import socket
import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    directory, role, _cluster, fd = sys.argv  # The cluster's name is there for `ps` to show.
    os.set_inheritable(int(fd), False)
    connection = socket.socket(fileno=int(fd))
    gc.disable()  # A start waits for these imports, which leave next to no garbage.
    if role == "agent":  # One that could not go on as its gateway's fork.
        from . import loader, rundir

        code = rundir.read_files(Path(directory, rundir.PACKAGE))
        # After a cleaning, anybody can make a directory of this name.
        sys.meta_path.insert(0, loader.MemoryImporter(rundir.PACKAGE, code))
        sys.path.remove(directory)
        from .agent import run_agent

        run_agent(Path(directory), connection, code)
    elif ":" in role:  # A helper's entry point.
        gc.enable()
        module, _, function = role.partition(":")
        getattr(import_module(f"...{module}", __package__), function)(connection)
    else:
        from .child import fork_server, run_child, stdio

        stdio.make_writes_wait()
        if role == "fork-server":
            fork_server.run_fork_server(connection)
        gc.enable()
        run_child(connection)
