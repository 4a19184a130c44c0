"""The Dask configuration with which a plain `Client()` connects."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from gpulaunch.cluster.host import rundir

from . import ucx
from .options import DaskOptions


@dataclass(frozen=True)
class ClientSettings:
    """What a client must know of a cluster besides its address. The record keeps it."""

    protocol: str
    ucx_with_gpu: dict[str, bool]
    ucx_without_gpu: dict[str, bool]
    cudf_spill: bool
    has_dashboard: bool = True

    @classmethod
    def of(cls, options: DaskOptions) -> ClientSettings:
        settings = ucx.settings(options, True), ucx.settings(options, False)
        has_dashboard = bool(options.scheduler_options.get("dashboard", options.dashboard))
        return cls(options.protocol, *settings, options.enable_cudf_spill, has_dashboard)

    def ucx(self, has_gpu: bool) -> dict[str, Any]:
        if self.protocol != "ucx" or has_gpu:
            return self.ucx_with_gpu
        return self.ucx_without_gpu | {"distributed.rmm.pool-size": None}

    def environment(
        self, address: str, key_directory: str, has_gpu: bool, dashboard: str | None
    ) -> dict[str, str]:
        """The variables for a client. They also undo those of another cluster's `env`."""
        config = {"scheduler-address": address, **self.ucx(has_gpu)}
        # A tls:// address is encrypted anyway, and requiring that would break a LocalCluster.
        tls = self.protocol == "tls"
        if not tls:
            config["distributed.comm.require-encryption"] = False
        for key, file in (("ca-file", rundir.CA), ("client.cert", rundir.KEY)):
            path = os.path.join(key_directory, file)
            config[f"distributed.comm.tls.{key}"] = path if tls else None
        config["distributed.comm.tls.client.key"] = None  # It is in the certificate's file.
        if dashboard:
            config["distributed.dashboard.link"] = dashboard
        variables = {
            "DASK_" + key.upper().replace(".", "__").replace("-", "_"): str(value)
            for key, value in config.items()
        }
        return variables | ({"CUDF_SPILL": "on"} if self.cudf_spill else {})
