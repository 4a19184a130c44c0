"""Starting, calling and stopping this host's agents, or what is left of them."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from ....base import timeouts
from ....base.debug import ignoring
from ....base.rpc import Peer, RemoteError
from ....base.run_id import RunId
from ....base.waiting import first, until
from ...calls import AGENT, AgentCalls
from ...facts import WorkloadPython
from ...messages import (
    PROTOCOL,
    AgentReport,
    AgentStatus,
    ExistingRun,
    StopReport,
    StopRequest,
    Warmup,
    parse_final_status,
)
from .. import loader, processes, rundir, sweep
from ..logs import read_final_status
from .agent_fork import AgentFork

_NO_ANSWER = (RemoteError, OSError, asyncio.TimeoutError)


class AgentManager:
    """Answers `RunCalls`."""

    def __init__(
        self, code: dict[str, bytes], setup_tag: int | None, fork: AgentFork | None
    ) -> None:
        self._code = code
        self._setup_tag = setup_tag
        """That of whatever this login's --setup has started, until an agent takes it over."""
        self._peers: dict[RunId, Peer] = {}
        self._fork = fork
        self._has_launched = False

    async def launch_agent(
        self, run: RunId, python: WorkloadPython, warmup: Warmup, lease: float, upload_size: int
    ) -> None:
        from ..probe.logind import agent_prefix

        assert self._fork and not self._has_launched, "each agent needs a login of its own"
        files = rundir.code_files(self._code)
        files[rundir.MANIFEST] = json.dumps(rundir.new_manifest(run)).encode()
        directory = rundir.create(files, upload_size)
        try:
            connection = self._fork.launch(run, directory, agent_prefix())
        except OSError:
            rundir.remove_tree(directory)
            raise
        self._has_launched = True
        self._setup_tag = None
        self._peers[run] = await Peer.over_socket(connection)
        await (await self.agent(run)).warm_up(python, warmup, lease)
        rundir.write_private(directory / loader.COPY, loader.pack(self._code, compression=0))

    async def agent(self, run: RunId) -> AgentCalls:
        return AGENT.client(await self._connect(run))

    async def live_agent(self, run: RunId) -> Peer | None:
        """The connection to an agent that we can talk to. Without one, its files hold the truth."""
        manifest = await _live_manifest(run)
        if manifest and manifest["protocol"] == PROTOCOL:
            with ignoring(RemoteError, ConnectionError):  # It has just ended.
                return await self._connect(run)
        return None

    async def pass_on(self, run: RunId, op: str, arguments: dict[str, Any], is_stream: bool) -> Any:
        """Make a controller's call to an agent."""
        peer = await self._connect(run)
        if is_stream:
            return peer.stream(op, **arguments)
        try:
            return await peer.call(op, **arguments)
        except ConnectionError:
            raise RemoteError("the agent has ended", "`gpulaunch logs` shows why") from None

    async def agent_report(self, run: RunId, log_directory: str | None) -> AgentReport:
        report = AgentReport(agent="up", status=None, exit_reason=None, changed_packages=[])
        if status := await self._live_status(run, with_activity=True):
            return {**report, "status": status, "changed_packages": _changed_packages(status)}
        if is_other_release(run):
            return {**report, "agent": "other-release"}
        if _has_agent(run):
            return {**report, "agent": "frozen"}
        found = rundir.locate(run)
        reason = processes.read_text(str(found[0] / rundir.EXIT_REASON_FILE)) if found else None
        status = await _final_status(log_directory)
        return {**report, "agent": "gone", "status": status, "exit_reason": reason}

    async def lost_lines(self, run: RunId) -> int | None:
        """How many log lines the agent could not write. None if there is no agent."""
        if not await _live_manifest(run):
            return None
        status = await self._live_status(run)
        return status["lost_lines"] if status else 0

    async def existing_runs(self, current: RunId) -> list[ExistingRun]:
        runs = _runs_named(current.name) - {current}
        for _, manifest in rundir.find(current.name):
            if not manifest["claimed"] and rundir.has_agent(manifest):
                runs.discard(RunId(current.name, manifest["run"]))  # A rival; the claim decides.
        return [
            ExistingRun(
                run=run.id,
                status=await self._live_status(run, with_activity=True),
                has_agent=_has_agent(run),
            )
            for run in runs
        ]

    async def stop_runs(
        self, name: str, runs: list[str] | None, request: StopRequest, log_directory: str | None
    ) -> StopReport:
        found = _runs_named(name)
        # All that is left of a run may be a process with its tag.
        chosen = found if runs is None else {RunId(name, each) for each in runs}
        statuses = await asyncio.gather(*(self._ask_to_stop(r, request) for r in chosen & found))
        survivors = []
        for run in chosen:
            grace = _grace_of_leftovers(run, request)
            survivors += await asyncio.to_thread(sweep.end_run, run, grace, self._setup_tag)
        for path, manifest in list(rundir.find(name)):
            if RunId(name, manifest["run"]) in chosen and not survivors:
                rundir.remove(path, manifest)
        return StopReport(
            runs=len(chosen & found),
            status=next(filter(None, statuses), None) or await _final_status(log_directory),
            survivors=[processes.describe(process.pid) for process in survivors],
            has_other_run=any(map(_has_agent, found - chosen)),
        )

    async def close(self) -> None:
        """End what --setup has started for an agent that never came."""
        for peer in self._peers.values():
            peer.close()
        if self._setup_tag:
            await sweep.end_tagged(self._setup_tag, timeouts.TERM)

    async def wait_for_agent(self) -> None:
        """Wait until the one that this login has launched has ended."""
        if self._fork and self._has_launched:
            limit = max(map(rundir.grace_of, self._peers), default=0) + timeouts.AGENT_STOP
            await until(self._fork.has_ended, limit)

    async def _ask_to_stop(self, run: RunId, request: StopRequest) -> AgentStatus | None:
        """An agent that does not answer is left to the sweep."""
        manifest = await _live_manifest(run)
        status = await self._live_status(run)
        if not (manifest and (status or is_other_release(run))):
            return None
        with ignoring(*_NO_ANSWER):
            agent = AGENT.client(await self._connect(run, any_release=True))
            if status:
                stopping = agent.stop(**request)
            else:
                stopping = agent.stop(request["reason"], request["grace"], request["whole"])
            final = await self._await_stop(run, stopping, request)
            status = final if status else None  # Another release's is read from its file.
        await until(lambda: not rundir.has_agent(manifest), timeouts.AGENT_STOP)
        return status

    async def _await_stop(
        self, run: RunId, stopping: Awaitable[AgentStatus], request: StopRequest
    ) -> AgentStatus:
        """An agent that waits out its processes' graces gets more time while it answers."""
        task = asyncio.ensure_future(stopping)
        patience = 2 * request["grace"] + timeouts.AGENT_STOP
        while not await first(task, timeout=patience):
            if request["overrides_grace"] or not await self._live_status(run):
                break
        return await asyncio.wait_for(task, 0)

    async def _live_status(self, run: RunId, with_activity: bool = False) -> AgentStatus | None:
        async def ask() -> AgentStatus:
            agent = await self.agent(run)
            asking: Awaitable[AgentStatus] = agent.status() if with_activity else agent.snapshot()
            return await asking

        with ignoring(*_NO_ANSWER):
            return await asyncio.wait_for(ask(), timeouts.AGENT_ANSWER)
        return None

    async def _connect(self, run: RunId, any_release: bool = False) -> Peer:
        if run in self._peers and not self._peers[run].closed.done():
            return self._peers[run]
        found = rundir.locate(run) if await _live_manifest(run) else None
        if not found:
            raise RemoteError("the cluster is not running here", "`gpulaunch status` says more")
        is_ours = found[1]["protocol"] == PROTOCOL
        if not (is_ours or any_release):
            what = "its agent is of another release of gpulaunch"
            raise RemoteError(what, "`gpulaunch stop`, and start the cluster again")
        streams = await asyncio.open_unix_connection(found[0] / rundir.SOCKET)
        peer = Peer.over_streams(*streams, None)
        if is_ours:
            self._peers[run] = peer
        return peer


def _grace_of_leftovers(run: RunId, request: StopRequest) -> float:
    """For processes whose agent has not ended them, since it is dead or frozen."""
    own = rundir.grace_of(run)
    return max(request["grace"] if own and request["overrides_grace"] else own, timeouts.TERM)


async def _live_manifest(run: RunId) -> rundir.Manifest | None:
    """The manifest of the run's agent if that lives. It waits for one that is being repaired."""
    await until(lambda: not _is_under_repair(run), timeouts.REPAIR + 1, 0.1)
    found = rundir.locate(run)
    return found[1] if found and rundir.has_agent(found[1]) else None


def _has_agent(run: RunId) -> bool:
    found = rundir.locate(run)
    return bool(found and rundir.has_agent(found[1]))


def _is_under_repair(run: RunId) -> bool:
    """Whether a cleaner has just taken the socket or the manifest of an agent that lives."""
    if found := rundir.locate(run):
        return rundir.has_agent(found[1]) and not (found[0] / rundir.SOCKET).exists()
    return run in _runs_named(run.name)


def is_other_release(run: RunId) -> bool:
    """Whether the run has a live agent that speaks another protocol."""
    found = rundir.locate(run)
    return bool(found and rundir.has_agent(found[1]) and found[1]["protocol"] != PROTOCOL)


def _runs_named(name: str) -> set[RunId]:
    """Runs that have a directory or a marked process here."""
    runs = {RunId(name, manifest["run"]) for _, manifest in rundir.find(name)}
    marked = map(processes.run_of, processes.pids())
    return runs | {run for run in marked if run and run.name == name}


def _changed_packages(status: AgentStatus) -> list[str]:
    from ..probe.software import changes_since

    installed = processes.read_text(os.path.join(status["directory"], rundir.INSTALLED))
    return changes_since(json.loads(installed or "{}"))


async def _final_status(log_directory: str | None) -> AgentStatus | None:
    content = await read_final_status(Path(log_directory)) if log_directory else None
    if content:
        with ignoring(ValueError):
            return parse_final_status(json.loads(content))
    return None
