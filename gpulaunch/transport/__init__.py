"""A byte pipe to `/bin/sh` on a host, through asyncssh or a subprocess (local, ssh, srun)."""

from gpulaunch.transport.base import Login, Pipe, Prompter
from gpulaunch.transport.connector import Connector

__all__ = ["Connector", "Login", "Pipe", "Prompter"]
