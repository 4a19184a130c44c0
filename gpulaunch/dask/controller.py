"""This machine's Dask: its versions and settings, read without importing it where that can be."""

from __future__ import annotations

import os
import site
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpulaunch.cluster import local_info
from gpulaunch.cluster.host.probe.software import packages
from gpulaunch.cluster.plan.model import ControllerInfo
from gpulaunch.errors import OptionError, Problem

_UCX_VARIABLES = ("DASK_UCX__", "DASK_DISTRIBUTED__COMM__UCX__")


@dataclass(frozen=True)
class DaskController(ControllerInfo):
    dask_config: dict[str, Any] = field(default_factory=dict)
    """The user's own settings, unfiltered."""


def read_controller() -> DaskController:
    common = local_info.controller()
    installed = packages(["dask", "distributed"])
    versions = {name: version for name, version in installed.items() if version}
    variables = {key: value for key, value in os.environ.items() if key.startswith(_UCX_VARIABLES)}
    return DaskController(
        common.versions | versions, common.environment | variables, _dask_settings()
    )


def _dask_settings() -> dict[str, Any]:
    """What the user has set in files, in variables or in this process, without Dask's defaults."""
    folders = [Path(prefix, "etc/dask") for prefix in (sys.prefix, *site.PREFIXES)]
    folders += [Path("/etc/dask"), Path("~/.config/dask").expanduser()]
    has_files = any(any(folder.glob("*")) for folder in folders)
    has_variables = any(key.startswith("DASK_") for key in os.environ)
    if not (has_files or has_variables or "dask.config" in sys.modules):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Of old keys, which we translate.
            import dask.config

            unchanged = dask.config.merge(*dask.config.defaults, dask.config.collect(env={}))
            return dask.config.merge(dask.config.collect(), _changes(dask.config.config, unchanged))
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError, MemoryError) as error:
        evidence = tuple(str(error).splitlines())
        raise OptionError(Problem("Dask's configuration", "cannot be read", "", evidence)) from None


def _changes(config: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a nested configuration that differ from `before`."""
    changes: dict[str, Any] = {}
    for key, value in config.items():
        old = before.get(key)
        if isinstance(value, Mapping):
            if inner := _changes(value, old if isinstance(old, Mapping) else {}):
                changes[key] = inner
        elif repr(value) != repr(old):  # An array's `!=` would give no single answer.
            changes[key] = value
    return changes
