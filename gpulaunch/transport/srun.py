"""A shell as a step of the Slurm job that this program runs in."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from gpulaunch.hosts.model import Host
from gpulaunch.transport.base import REMOTE_COMMAND
from gpulaunch.transport.failure import Failure, last_lines
from gpulaunch.transport.pacing import Clock
from gpulaunch.transport.process import ProcessPipe

ONE_TASK_WITH_EVERYTHING = (
    "--nodes=1",
    "--ntasks=1",
    "--overlap",  # Later commands need a step beside the cluster's own.
    "--whole",
    "--cpu-bind=none",
    "--mem=0",
    "--mpi=none",
    "--unbuffered",  # Else output waits for a newline.
)

# srun takes these variables, by prefix, as options. They describe the job's own tasks, and would
# give the step one task's share of the node, or label and redirect its output.
TASK_SHAPING = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU_BIND",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_HINT",
    "SLURM_LABELIO",
    "SLURM_MEM_PER_",
    "SLURM_NTASKS_PER_",
    "SLURM_STD",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)


async def open_step(host: Host, srun_args: str | None, clock: Clock) -> ProcessPipe:
    try:
        extra = shlex.split(srun_args or "")
    except ValueError as error:
        raise Failure(f"--srun-args cannot be read: {error}", "quote it as for a shell") from None
    if "SLURM_JOB_ID" not in os.environ and not any(arg.startswith("--jobid") for arg in extra):
        raise Failure(
            "--transport srun needs a Slurm job, and this command runs outside one",
            "run it under salloc or sbatch, or name a running job: --srun-args=--jobid=ID",
        )
    node = os.environ.get("SLURMD_NODENAME", host.name) if host.is_local else host.name
    place = [f"--nodelist={node}", f"--chdir={Path.home()}", "--job-name=gpulaunch"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(TASK_SHAPING)}
    env.pop("SLURM_GPUS", None)  # The total over all nodes, which one node cannot give.
    argv = ["srun", *ONE_TASK_WITH_EVERYTHING, *place, *extra, REMOTE_COMMAND]
    pipe = await ProcessPipe.start(argv, env=env)
    clock.last_words = lambda: last_lines(pipe.said)
    if await pipe.answers():
        return pipe
    raise Failure(
        "srun could not start a shell there",
        "check that the job is running, and that `scontrol show hostnames` lists this name",
        last_lines(pipe.said),
    )
