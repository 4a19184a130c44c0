"""What the workloads' processes have in common: NCCL's settings, and memcheck."""

from __future__ import annotations

import os

from gpulaunch.options import Options

from .plan.model import Diagnostics, Placement, ProbedHost

_NCCL_DEBUG = {"info": "INFO", "debug": "WARN"}


def nccl_debug(options: Options) -> str | None:
    return _NCCL_DEBUG.get(options.mode)


def sanitizer_command(path: str) -> list[str]:
    # By default a finding destroys the context, and a failed but handled API call is a finding.
    command = [path, "--tool", "memcheck", "--log-file", "/dev/stderr"]
    command += ["--destroy-on-device-error", "kernel", "--report-api-errors", "no"]
    if os.path.basename(path) == "compute-sanitizer":
        command += ["--padding", "256", "--launch-timeout", "0"]
    return command


def check_sanitizer(
    probed: ProbedHost, placement: Placement, options: Options, diagnostics: Diagnostics
) -> None:
    if placement.gpus and options.wants_memcheck and not probed.facts["sanitizer"]:
        diagnostics.error(
            "packages",
            probed.label,
            "memcheck needs compute-sanitizer or cuda-memcheck, and neither is in PATH, "
            "CUDA_HOME or the usual CUDA folders",
            "install the CUDA toolkit, add --env CUDA_HOME=DIR, or use --no-memcheck",
        )
