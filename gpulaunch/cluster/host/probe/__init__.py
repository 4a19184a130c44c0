"""The facts about a host, from which the controller plans. Nothing here changes the host."""

from __future__ import annotations

import asyncio
import json
import os
import sys

from ....base.rpc import RemoteError
from ...facts import HostFacts, ProbeRequest, SoftwareFacts
from .. import processes
from ..activation import activated

_VARIABLES = ("CUDA_", "NCCL_", "UCX_", "SSH_CONNECTION", "LD_LIBRARY_PATH")


async def gather_facts(request: ProbeRequest, software_source: bytes) -> HostFacts:
    from ..gpus import driver as gpus
    from . import directories, logind, network, system

    timeout = request["gpu_timeout"]
    driver = await gpus.read_driver(timeout) if timeout else gpus.NO_DRIVER
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    return HostFacts(
        **await _describe_software(request, software_source),
        machine=processes.machine(),
        environment=system.nccl_settings() | variables,
        cpus=sorted(os.sched_getaffinity(0)),
        cores=system.cores(),
        memory=system.memory(),
        driver=driver,
        nvidia_cards=system.nvidia_cards(),
        has_gpu_gres=bool(driver["gpus"]) and await _has_gpu_gres(),
        infiniband=system.infiniband_ports(),
        addresses=network.addresses(),
        taken_ports=network.taken_ports(request["ports"]),
        directories=directories.find_directories(request["directories"], request["upload_size"]),
        logout_effect=logind.logout_effect(),
    )


async def _has_gpu_gres() -> bool:
    """Whether Slurm has this node's GPUs as generic resources (GRES), to grant them to jobs."""
    import shutil

    node = os.environ.get("SLURMD_NODENAME")
    if not node or "CUDA_VISIBLE_DEVICES" in os.environ or not shutil.which("sinfo"):
        return False
    # sinfo gives up by itself, after Slurm's MessageTimeout.
    command = ["sinfo", "--all", "--noheader", "--format=%G", f"--nodes={node}"]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    return bool(process.returncode) or b"gpu" in output


async def _describe_software(request: ProbeRequest, source: bytes) -> SoftwareFacts:
    """Run `software` in the workload's Python, which is often this very one."""
    from . import software

    python = request["python"]
    if python["executable"] == sys.executable:
        return software.describe(request["packages"])
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        python["executable"],
        "-",
        *request["packages"],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        cwd="/",
        env=activated(python, os.environ, {}),
    )
    output, errors = await process.communicate(source)
    if process.returncode:
        evidence = errors.decode(errors="replace").splitlines()[-12:]
        raise RemoteError(f"{python['executable']} does not work there", "", evidence)
    facts: SoftwareFacts = json.loads(output.splitlines()[-1])
    return facts
