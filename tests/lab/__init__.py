"""Hosts, networks and GPUs for tests and benchmarks; docs/development.md is the manual."""

from .gpus import GiB, Gpu, MiB, MigSlice
from .host import TestHost
from .lab import Lab
from .machine import Machine
from .places import CHECKOUT
from .waiting import wait_until

__all__ = ["CHECKOUT", "GiB", "Gpu", "Lab", "Machine", "MiB", "MigSlice", "TestHost", "wait_until"]
