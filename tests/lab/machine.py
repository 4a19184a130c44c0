"""One machine that is controller and host at once, for tests that need no root."""

import contextlib
import getpass
import os
import shutil
import socket
import uuid
from pathlib import Path

import psutil

from .computer import Computer, Listener
from .driver import Driver
from .lab import Lab
from .places import CHECKOUT, PYTHON_BIN, SYSTEM_PATH, program, scratch_directory
from .ssh import Sshd, append_line, make_key

MARKER = "TEST_LAB_MACHINE"


class Machine(Driver):
    """Has the methods of its controller too: `set_gpus`, `processes`, `run` and so on.

    As root it is a lab's controller. For an ordinary user, or with `real_gpus`, it is the real
    machine with a private home.
    """

    def __init__(self, shared=(), real_gpus=False):
        super().__init__()
        self._ssh_host = None
        if os.geteuid() == 0 and not real_gpus:
            self._owner = Lab(shared)
            self.controller = self._owner.controller
        else:
            self._owner = self.controller = RealMachine(inherit_environment=real_gpus)

    @property
    def ssh_host(self):
        """A hostfile line for an sshd on a loopback port, which starts on first use."""
        if self._ssh_host is None:
            port = _free_port()
            ssh = self.controller.home / ".ssh"
            key = (ssh / "id_ed25519.pub").read_text().strip()
            self.controller.serve_ssh(key, f"ListenAddress 127.0.0.1:{port}")
            append_line(
                ssh / "known_hosts", f"[127.0.0.1]:{port} {self.controller.sshd.public_key}"
            )
            self._ssh_host = f"{self.controller.environment['USER']}@127.0.0.1 port={port}"
        return self._ssh_host

    def __getattr__(self, name):
        return getattr(self.controller, name)

    def computers(self):
        return [self.controller]

    def close(self):
        self._owner.close()


class RealMachine(Computer):
    """With no namespace to tell them by, its processes are those that carry its marker."""

    def __init__(self, inherit_environment):
        super().__init__("localhost", scratch_directory())
        self._marker = uuid.uuid4().hex
        self._authorized_key = None
        make_key(self.home / ".ssh/id_ed25519")
        if inherit_environment:
            self.setenv(**_inherited_environment())
        else:
            self.setenv(PATH=SYSTEM_PATH, LANG="C.UTF-8", LD_LIBRARY_PATH=self._driver.directory)
        path = f"{self._wrap_ssh()}:{PYTHON_BIN}:{self.environment['PATH']}"
        user = getpass.getuser()
        self.setenv(HOME=self.home, USER=user, LOGNAME=user, PATH=path, **{MARKER: self._marker})

    def processes(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(MARKER) == self._marker:
                    found.append(process)
        return found

    def process(self, pid):
        return psutil.Process(pid)

    def pid_of(self, process):
        return process.pid

    def listening(self):
        listeners = set()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                listeners |= {Listener(*s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}
        return sorted(listeners)

    def setenv(self, **variables):
        super().setenv(**variables)
        if self._authorized_key:
            self._write_authorized_keys()

    def serve_ssh(self, authorized_key, config):
        self._authorized_key = authorized_key
        self._write_authorized_keys()
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(0o755, exist_ok=True)  # Root's sshd insists on it.
        self.sshd = Sshd(
            self.directory / "sshd",
            f"{config}\nAuthorizedKeysFile {self.home}/.ssh/authorized_keys\n"
            "AuthenticationMethods publickey\nPermitUserRC no",
        )
        dying_with_us = [program("setpriv"), "--pdeathsig=KILL"]
        self.sshd.start(lambda sshd: self.popen(*dying_with_us, *sshd, "-D", env={MARKER: None}))

    def close(self):
        super().close()
        shutil.rmtree(self.directory)

    def _write_authorized_keys(self):
        """The key carries the logins' environment, as ~/.ssh/environment would be the real one."""
        options = [
            'environment="{}={}"'.format(key, value.replace('"', '\\"'))
            for key, value in self.environment.items()
            if key.isidentifier() and "\n" not in value and not value.endswith("\\")
        ]
        line = f"{','.join(options)} {self._authorized_key}\n"
        (self.home / ".ssh/authorized_keys").write_text(line)

    def _wrap_ssh(self):
        """OpenSSH ignores $HOME, so put an `ssh` on PATH that keeps out of the real ~/.ssh."""
        ssh = self.home / ".ssh"
        config = self.directory / "ssh_config"
        config.write_text(
            f"Include {ssh}/config\n"
            f"IdentityFile {ssh}/id_ed25519\n"
            f"UserKnownHostsFile {ssh}/known_hosts\n"
        )
        wrapper = self.directory / "bin/ssh"
        wrapper.parent.mkdir()
        if real := shutil.which("ssh"):
            wrapper.write_text(f'#!/bin/sh\nexec "{real}" -F {config} "$@"\n')
            wrapper.chmod(0o755)
        return wrapper.parent


def _inherited_environment():
    """All that may lead to the driver and to Python packages; nothing of the user's own set-up."""
    private = ("XDG_", "SSH_", "GPULAUNCH_", "DASK_", "PYTEST_")
    variables = {key: value for key, value in os.environ.items() if not key.startswith(private)}
    imports = filter(None, [*variables.get("PYTHONPATH", "").split(":"), CHECKOUT])
    variables["PYTHONPATH"] = ":".join(map(os.path.abspath, imports))
    variables.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))
    return variables


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
