"""The fork of a gateway that becomes its agent, which spares a start one interpreter a host."""

from __future__ import annotations

import ctypes
import json
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from ....base.run_id import RunId
from .. import processes

_FIRST_ADDRESS = 45
"""Among the fields of /proc/PID/stat that follow the name: where the arguments begin."""


class AgentFork:
    """It waits to be launched, or ends with the gateway. Make it before any loop or thread."""

    def __init__(self, code: dict[str, bytes]) -> None:
        self._connection, theirs = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._connection.detach()
                _wait_for_launch(theirs, code)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()

    def launch(self, run: RunId, directory: Path, prefix: list[str]) -> socket.socket:
        """Returns the connection to the agent. `prefix` is a command that must run it."""
        request = [str(directory), run.name, processes.marker(run), prefix]
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        return self._connection

    def has_ended(self) -> bool:
        return processes.inspect(self._pid) is None


def _wait_for_launch(connection: socket.socket, code: dict[str, bytes]) -> NoReturn:
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    processes.close_files(keep={0, 1, 2, connection.fileno()})
    from ..agent import run_agent

    request = connection.makefile("rb", buffering=0).readline()
    if not request:
        os._exit(0)
    directory, name, marker, prefix = json.loads(request)
    os.setsid()
    os.chdir("/")
    os.environ[processes.MARKER] = marker
    command = [sys.executable, "-S", directory, "agent", name, str(connection.fileno())]
    if not prefix and _show_as(command, f"{processes.MARKER}={marker}"):
        run_agent(Path(directory), connection, code)
    connection.set_inheritable(True)
    command = [*prefix, *command]
    os.execvp(command[0], command)


def _show_as(command: list[str], variable: str) -> bool:
    """Have /proc show this command and this one variable. False if it has no room for them.

    It reads both from the memory in which the process was given them, as `setproctitle` knows.
    """
    fields = processes.read_text("/proc/self/stat").rpartition(")")[2].split()
    arguments, arguments_end, variables, variables_end = map(int, fields[_FIRST_ADDRESS:][:4])
    title = os.fsencode(" ".join(command)) + b"\0"
    entry = os.fsencode(variable) + b"\0"
    if len(title) >= arguments_end - arguments or len(entry) > variables_end - variables:
        return False
    for name, value in os.environ.items():
        os.putenv(name, value)  # The C library then has its own copy.
    # A last byte that is not zero tells Linux to stop at the first that is.
    ctypes.memmove(arguments, title.ljust(arguments_end - arguments), arguments_end - arguments)
    ctypes.memset(variables, 0, variables_end - variables)
    ctypes.memmove(variables, entry, len(entry))
    return True
