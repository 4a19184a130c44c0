"""One process of a job: its streams, its end, and what it has to report."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from contextlib import suppress

from ...base.waiting import first
from ...cluster.host import processes
from ...cluster.host.agent.attempt import Attempt
from ...cluster.host.agent.supervisor import Exit, SupervisedProcess, Supervisor
from ..messages import (
    CANNOT_RUN,
    JOB_CAUSE_TIMEOUT,
    SAVE_STACKS_TIMEOUT,
    AttemptLaunch,
    JobsAssignment,
    ProcessExit,
    ProcessLaunch,
    job_log_name,
)
from ..spec import JobSpec
from .attached import AttachedStreams
from .command import make_spec
from .gpus import gpu_use
from .last_words import lost_a_peer
from .launchers import has_separate_world
from .output import REDRAW_INTERVAL, JobOutput

_NCCL_DUMP_TIMEOUT = 5.0
"""How long a rank may write its flight record, or exit by itself, once NCCL has given up."""
_POLL_INTERVAL = 0.2
_WATCH_INTERVAL = 0.5
_SEPARATE_WORLD = (
    "was ended, since its launcher would train apart from the other ranks; "
    "use `--per-gpu -- python SCRIPT`, or have its script add to PYTHONPATH and not replace it"
)


class JobSupervisedProcess(SupervisedProcess):
    """One process of a job. It is never restarted: a retry is the dispatcher's decision."""

    def __init__(
        self,
        supervisor: Supervisor,
        host: JobsAssignment,
        attempt: AttemptLaunch,
        launch: ProcessLaunch,
        workdir: str,
    ) -> None:
        request = JobSpec.from_json(attempt["spec"])
        log = job_log_name(attempt["job"], launch["rank"], attempt["attempt"])
        spec, remark = make_spec(supervisor.launcher, host, request, launch, log, workdir)
        super().__init__(supervisor, spec)
        self.gpu_use = gpu_use(host, attempt, launch)
        self.log.filter = self._output = JobOutput()
        self.streams: AttachedStreams | None = None
        self._was_stopped = False
        self._ranks = len(attempt["places"]) if request.has_ranks else 0
        self._failure: str | None = None
        """Why this host has ended it as failed."""
        if request.has_streams(launch["rank"]):
            try:
                self.streams = AttachedStreams(request.terminal, self.log)
            except OSError:
                self.task.cancel()
                self.discard()
                raise
            self.stdio = self.streams.child_ends
        if remark:
            line = f"[gpulaunch] this job gets a fresh interpreter, since {remark}\n"
            os.write(self.stdio[2] if self.stdio else self.log.fd, line.encode())

    @property
    def pid(self) -> int | None:
        return self.attempt.pid if self.attempt else None

    @property
    def exit_code(self) -> int:
        """As a shell gives it, once the process itself has ended."""
        status = self.attempt.ended.result() if self.attempt else None
        if status is None:
            return CANNOT_RUN
        return processes.shell_status(status) or (1 if self._failure else 0)

    async def while_running(self, attempt: Attempt) -> None:
        if self._ranks:
            await asyncio.gather(self._show_progress_bars(), self._watch_rank(attempt))
        else:
            await self._show_progress_bars()

    async def _show_progress_bars(self) -> None:
        """Show a progress bar's latest state now and then, also if the bar has stalled."""
        while True:
            await asyncio.sleep(REDRAW_INTERVAL)
            if self._output.redraws.held:
                self.log.flush()

    async def _watch_rank(self, attempt: Attempt) -> None:
        """Fail a rank that would hold its GPUs to no purpose."""
        assert attempt.pid
        failure = None
        while not failure:
            await asyncio.sleep(_WATCH_INTERVAL)
            if self._ranks > 1 and await asyncio.to_thread(has_separate_world, attempt.pid):
                failure = _SEPARATE_WORLD
            elif self._has_nccl_given_up():
                failure = "was ended, since NCCL had given up on a collective"
                await self._save_stacks("NCCL has given up")
        if not (self._was_stopped or attempt.has_exited):
            self._failure = failure
            await attempt.terminate(self.spec["grace"])

    def _has_nccl_given_up(self) -> bool:
        """PyTorch would end the rank too, but a minute later, unless it is told to go on."""
        since = self._output.nccl_gave_up_at
        if not since or self.spec["env"].get("TORCH_NCCL_ASYNC_ERROR_HANDLING") in ("0", "2"):
            return False
        return time.monotonic() - since > _NCCL_DUMP_TIMEOUT

    async def _save_stacks(self, reason: str) -> None:
        from ...stacks.host.jobs import save_stacks  # Most agents can do without the memory.

        await first(save_stacks({(0, 0): self}, reason), timeout=SAVE_STACKS_TIMEOUT)

    async def classify_exit(self, attempt: Attempt) -> Exit:
        if self._failure:
            return Exit("crashed", self._failure)
        if self._was_stopped:
            return Exit("stopped", attempt.describe_end())
        return await super().classify_exit(attempt)

    async def wait_until_started(self) -> None:
        await super().wait_until_started()
        if self.streams:
            self.streams.close_child_ends()

    async def wait_until_ended(self) -> ProcessExit:
        """Until its last descendant has ended too, and all of its output has been taken in."""
        await first(self.task)
        while self.attempt and (left := self.attempt.descendants()):
            while any(processes.is_alive(each.pid, each.started) for each in left):
                await asyncio.sleep(_POLL_INTERVAL)
        if self.streams:
            await asyncio.wait(self.streams.pumps)
        kills = self.attempt.describe_kills() if self.attempt else None
        if kills:
            self.log.event(kills, alarm=True)
        await self.log.sync()
        if self.streams:
            self.streams.close_input()
        self.discard()
        return ProcessExit(
            exit_code=self.exit_code,
            what=self.reason or "",
            was_stopped=self._was_stopped,
            was_killed=bool(kills),
            last_lines=self._output.last_lines(),
            traceback_age=self._output.traceback_age(),
            findings=self.status()["findings"],
            gpu_error=self.attempt.gpu_error() if self.attempt else None,
        )

    async def terminate(self, grace: float | None) -> None:
        """Send all of its processes SIGTERM, and SIGKILL after `grace` or else the job's own."""
        if grace is None:
            grace = self.spec["grace"]
        while not self.attempt:  # Its task has yet to take its first step.
            await asyncio.sleep(0)
        self.log.flush()
        if self._output.traceback_age() is not None and not lost_a_peer(self._output.last_lines()):
            # It is failing by itself, and may be the cause, whose own exit code is wanted.
            await first(self.attempt.ended, timeout=min(grace, JOB_CAUSE_TIMEOUT))
        if self.spec["keeps_descendants"] or not self.attempt.has_exited:
            self._was_stopped = not self._failure
        await self.attempt.terminate(grace)

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self.attempt and self.pid and not self.attempt.has_exited:
                os.killpg(self.pid, number)

    def hang_up(self) -> None:
        """Its reader has gone: do as a terminal would."""
        assert self.streams
        self.streams.detach()
        self.send_signal(signal.SIGHUP)
