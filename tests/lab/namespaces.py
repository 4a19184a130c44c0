"""A host's namespaces. They have no names, so they vanish with the process that made them."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from .places import program

INIT = [os.path.realpath(sys.executable), "-I", "-S", str(Path(__file__).with_name("init.py"))]
ALL_BUT_PID = ["--net", "--uts", "--ipc", "--mount"]

libc = ctypes.CDLL(None, use_errno=True)


class Namespaces:
    def __init__(self, **description):
        """Start init.py in new namespaces; `description` holds the arguments of its `build`."""
        self._holder = subprocess.Popen(
            [program("unshare"), *ALL_BUT_PID, "--pid", "--fork", "--kill-child", *INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd="/",
            env={},
            start_new_session=True,
        )
        print(json.dumps(description, default=str), file=self._holder.stdin, flush=True)
        answer = self._holder.stdout.readline()
        if not answer.strip().isdigit():
            raise RuntimeError(f"cannot make a test host:\n{answer}{self._holder.communicate()[0]}")
        self.pid = int(answer)
        self.root = Path(f"/proc/{self.pid}/root")
        self._identity = os.readlink(f"/proc/{self.pid}/ns/pid")

    def enter(self, *more):
        """The start of a command line that enters all but the PID namespace."""
        return [program("nsenter"), f"--target={self.pid}", *ALL_BUT_PID, *more]

    @contextlib.contextmanager
    def adopting_children(self):
        """Have this thread's new children born in the PID namespace.

        `nsenter --pid` would stand between a test and its process, and swallow the signals.
        """
        _set_pid_namespace(self.pid)
        try:
            yield
        finally:
            _set_pid_namespace(os.getpid())

    def processes(self):
        """Every live process but init."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != self.pid and os.readlink(f"/proc/{pid}/ns/pid") == self._identity:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def close(self):
        """End init, upon which the kernel kills everything else in the namespace."""
        self._holder.communicate(timeout=60)


def inner_pid(process):
    """A process's number on its own host, or None if it has gone."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("NSpid:"):
                return int(line.split()[-1])
    return None


def _set_pid_namespace(pid):
    with open(f"/proc/{pid}/ns/pid", "rb") as namespace:
        if libc.setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), namespace.name)
