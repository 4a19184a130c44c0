"""Several agents in the test's own process, on a clock that only the test moves.

The jobs workload, the agents' links and the calls between them are the real ones. Below them, the
network, the GPUs and the jobs' processes are simulated, and a disk never makes anybody wait.
"""

import asyncio
import contextvars
import os
import random
import time
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

from made_up_jobs import make_assignment, make_request, no_mounts
from simulated_parts import Disk, Process, socket_pair

from gpulaunch.base.rpc import Peer
from gpulaunch.base.waiting import own_tasks
from gpulaunch.cluster.host.agent import coordinator
from gpulaunch.jobs.calls import JOBS
from gpulaunch.jobs.host import (
    directory,
    dispatcher,
    history,
    journal,
    results,
    runner,
    steps,
    workload,
)
from gpulaunch.jobs.host.gpus import GpusUnusable
from gpulaunch.jobs.host.transitions import apply
from gpulaunch.jobs.messages import UNFINISHED

SILENCE = 20
GRACE = 3
LONG = 3 * SILENCE
"""After this, every limit of an outage has run out."""
_AGENT = contextvars.ContextVar("agent", default=None)


class Simulation:
    """A cluster. Its first host is the master."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.run = "run"
        self.is_leased = False
        self.hosts = {}
        self.processes = []
        """All that were ever started."""
        self.errors = []
        self.repeats = 0
        """The chance that a message is delivered a second time, a little later."""
        self.chance = random.Random(0)
        self._now = 1000.0
        self._listener = None
        self._synced_sizes = {}
        self._loop = asyncio.get_running_loop()
        self._loop.set_task_factory(self._make_task)
        self._loop.set_exception_handler(lambda _, context: self.errors.append(context))
        monkeypatch.setattr(time, "monotonic", lambda: self._now)
        monkeypatch.setattr(time, "time", lambda: 1e9 + self._now)
        monkeypatch.setattr(asyncio, "start_server", self._listen)
        monkeypatch.setattr(asyncio, "open_connection", self._connect)
        monkeypatch.setattr(coordinator, "tls_context", lambda *_: None)
        monkeypatch.setattr(journal, "FileThread", Disk)
        monkeypatch.setattr(steps, "FileThread", Disk)
        monkeypatch.setattr(history, "_DISK", Disk())
        monkeypatch.setattr(results, "DISK", Disk())
        monkeypatch.setattr(os, "fsync", self._note_sync)
        monkeypatch.setattr(os, "fdatasync", self._note_sync)
        monkeypatch.setattr(runner, "JobSupervisedProcess", partial(Process, self))
        monkeypatch.setattr(runner.JobRunner, "save_stacks", _save_no_stacks)
        monkeypatch.setattr(steps, "JobGpus", lambda *_: _AGENT.get().host)
        monkeypatch.setattr(directory.JobDirectories, "open", _open_directory)
        monkeypatch.setattr(dispatcher, "apply", _checked_apply)

    def __getitem__(self, label):
        return self.hosts[label]

    @property
    def master(self):
        return next(iter(self.hosts.values()))

    @property
    def jobs(self):
        """A controller's calls to the master."""
        return self.master.agent.calls

    async def start(self, **gpus):
        for label, count in gpus.items():
            self.hosts[label] = Host(self, label, count)
            await self.hosts[label].start()

    async def submit(self, count=1, **fields):
        """The first job's number. By default, a job takes one GPU anywhere."""
        spec = make_request(**{"gpus": 1, "grace": GRACE, **fields}).as_json()
        numbers = await self.jobs.submit_jobs([spec] * count)
        await self.settle()
        return numbers[0]

    async def all_jobs(self):
        await self.settle()
        return await self.find()

    async def find(self, *words, **query):
        query = {"run": self.run, "words": words, "states": None, "recent": None, **query}
        pages = [page async for page in self.jobs.list_jobs(query)]
        if pages[0]["no_such_job"]:
            raise LookupError(pages[0]["no_such_job"][0])
        return [job for page in pages for job in page["jobs"]]

    async def retry(self, *numbers, start=None, **changes):
        """Those that are queued, and the refusals."""
        start = start or self.master.agent.workload.queue.summary()["start"]
        queued, refusals = await self.jobs.retry_jobs(start, numbers, changes)
        await self.settle()
        return queued, refusals

    async def stop(self):
        self.master.agent.begin_stop("it was asked to")
        await self.advance(GRACE + 1)

    async def start_anew(self):
        """Another start of the same name, on the same hosts."""
        self.run += "+"
        for host in self.hosts.values():
            host.kill()
        for host in self.hosts.values():
            await host.start()

    async def cut_power(self):
        """To the master. Its journal loses what was not synced, and ends in a torn line."""
        self.master.cut_off()
        self.master.kill()
        await self.settle()
        for path in self.folder.rglob(journal.FILE):
            size = self._synced_sizes[path.stat().st_ino]
            os.truncate(path, min(path.stat().st_size, size + self.chance.randrange(20)))

    async def resume(self):
        for host in self.hosts.values():
            if host is self.master or host.agent.is_dead or host.agent.stop_reason:
                await host.reconnect()
                await host.start()
        await self.advance(3)

    async def job(self, number):
        return (await self.all_jobs())[number - 1]

    async def states(self):
        return [job["state"] for job in await self.all_jobs()]

    def running(self, job=None):
        return [each for each in self.processes if each.is_alive and job in (None, each.job)]

    async def end(self, job, exit_code=0, **more):
        """Let all of the job's processes exit."""
        assert self.running(job)
        for process in self.running(job):
            process.exit(exit_code, **more)
        await self.settle()

    async def settle(self):
        """Return once all has happened that takes no time."""
        await asyncio.sleep(0)
        while self._loop._ready:
            await asyncio.sleep(0)
        assert not self.errors, self.errors

    async def advance(self, seconds):
        for _ in range(int(2 * seconds)):
            await self.settle()
            self._now += 0.5
        await self.settle()

    async def close(self):
        for host in self.hosts.values():
            host.kill()
        await self.settle()
        self._loop.set_task_factory(None)

    def _note_sync(self, descriptor):
        info = os.fstat(descriptor)
        self._synced_sizes[info.st_ino] = info.st_size

    def _make_task(self, loop, coroutine, **keywords):
        task = asyncio.Task(coroutine, loop=loop, **keywords)
        agent = _AGENT.get()
        if agent and agent.is_dead:
            task.cancel()
        elif agent:
            agent.tasks.add(task)
            task.add_done_callback(agent.tasks.discard)
        return task

    async def _listen(self, serve, *_, **__):
        self._listener = _AGENT.get(), serve
        return SimpleNamespace(sockets=[SimpleNamespace(getsockname=lambda: ("", 8788))])

    async def _connect(self, *_, **__):
        caller = _AGENT.get()
        while caller.host.is_cut_off or self.master.is_cut_off:
            await asyncio.sleep(0.5)
        master, serve = self._listener
        if master.is_dead:
            raise ConnectionRefusedError
        ours, theirs = socket_pair(self, caller, master)
        master.spawn(serve(theirs.reader, theirs))
        return ours.reader, ours


class Host:
    """A machine, which outlasts its agents. It also stands in for its `JobGpus`."""

    def __init__(self, simulation, label, gpus):
        self.simulation, self.label = simulation, label
        self.assignment = make_assignment(label, gpus) | {"position": len(simulation.hosts)}
        self.agent = None
        self.is_cut_off = False
        self.blocked = {}
        """The obstacles, by slot."""
        self.reserved_slots = set()
        self.disk_error = None
        """What making a job's directory raises."""
        self.disk_answers = asyncio.Event()
        self.disk_answers.set()
        self.open_directories = []
        self.prepared = []
        """The launches of the attempts whose directories it has made."""

    @property
    def log_directory(self):
        return self.simulation.folder / "name" / self.label / self.simulation.run

    async def start(self):
        """Give it a new agent, as `start` and `add` do."""
        self.kill()
        self.agent = Agent(self)
        await self.agent.spawn(self.agent.open())
        await self.simulation.settle()

    def kill(self):
        """The agent dies, and the processes with it. Cut it off first for a power cut."""
        if self.agent and not self.agent.is_dead:
            self.agent.is_dead = True
            for end in self.agent.sockets:
                end.abort()
            for task in list(self.agent.tasks):
                task.cancel()
            for process in self.simulation.running():
                if process.host == self.label:
                    process.exit(137)

    def cut_off(self):
        self.is_cut_off = True

    async def reconnect(self):
        self.is_cut_off = False
        for host in self.simulation.hosts.values():
            for end in host.agent.sockets:
                end.deliver()
        await self.simulation.advance(1)

    def reset_connections(self):
        """As a firewall may, only the master's side learns of it."""
        for end in self.agent.sockets:
            if end.other.agent is not self.agent:
                end.other.reader.feed_eof()
                end.is_closed = end.other.is_closed = True

    def block(self, slot, needs_repair=False):
        what = f"the repair of GPU {slot}" if needs_repair else f"a stranger to leave GPU {slot}"
        self.blocked[slot] = {"what": what, "needs_repair": needs_repair}

    async def obstacles(self):
        return dict(self.blocked)

    @asynccontextmanager
    async def reserved(self, slots, max_age):
        obstacles = {slot: self.blocked[slot] for slot in slots if slot in self.blocked}
        if obstacles:
            raise GpusUnusable(obstacles)
        assert self.reserved_slots.isdisjoint(slots), "two jobs have one GPU"
        self.reserved_slots.update(slots)
        try:
            yield
        finally:
            self.reserved_slots.difference_update(slots)


class Agent:
    """What a workload and a link need of an agent."""

    def __init__(self, host):
        self.host = host
        self.is_dead = False
        self.stop_reason = None
        self.is_leased = host.simulation.is_leased
        self.ends_alone = False
        self.tasks = set()
        self.sockets = []
        self._context = contextvars.copy_context()
        self._context.run(_AGENT.set, self)
        self._context.run(own_tasks, host.simulation.errors.append)

    def spawn(self, coroutine):
        return self._context.copy().run(asyncio.create_task, coroutine)

    async def open(self):
        host, simulation = self.host, self.host.simulation
        assignment = {
            "host": host.label,
            "coordinator_address": "master",
            "coordinator_port": 8788,
            "log_directory": str(host.log_directory),
            "start_timeout": 60,
            "silence_timeout": SILENCE,
        }
        launcher = SimpleNamespace(assignment=assignment, fork_server=lambda: None)
        self.supervisor = SimpleNamespace(launcher=launcher, is_closed=False)
        kind = coordinator.Coordinator if host is simulation.master else coordinator.Uplink
        self.link = kind(self, assignment)
        self.workloads = no_mounts()
        self.workload = workload.create(self, host.assignment)
        await self.workload.restore()
        await self.link.open(None, self.workload.coordinator_handlers(), [])
        await self.workload.prepare()
        await self.workload.on_commit()
        ours, theirs = socket_pair(simulation, self, self)
        Peer.over_streams(ours.reader, ours, self.workload.controller_handlers())
        self.calls = JOBS.client(Peer.over_streams(theirs.reader, theirs, None))

    def begin_stop(self, reason, grace=0, failed=False, overrides_grace=False):
        async def stop():
            self.supervisor.is_closed = True
            await self.workload.close(None)
            if not self.ends_alone:
                await self.link.close()
            await self.workload.on_stopped()
            await self.workload.clean_up()
            self.host.kill()

        if not self.stop_reason:
            self.stop_reason = reason
            is_master = self.host is self.host.simulation.master
            self.ends_alone = is_master and failed and self.workload.has_lasting_work()
            if is_master and not self.ends_alone:
                self.link.spread_stop(coordinator.Stop(reason, 0, False, False))
            self.workload.on_stopping(reason)
            self.spawn(stop())

    def goes_on_without_master(self, reason):
        return self.workload.has_lasting_work()

    def on_member_joined(self, member):
        self.workload.on_member_joined(member)

    def on_link_changed(self):
        if self.link.is_connected:
            self.workload.on_coordinator_regained()
        else:
            self.workload.on_coordinator_lost()


async def _open_directory(directories, attempt):
    host = _AGENT.get().host
    await host.disk_answers.wait()
    if host.disk_error:
        raise host.disk_error
    host.prepared.append(attempt.launch)
    host.open_directories.append(attempt.launch["job"])
    attempt.until_close.callback(host.open_directories.remove, attempt.launch["job"])


async def _save_no_stacks(runner, job, reason):
    pass


def _check(state):
    """What must hold of the queue after every event."""
    held = {}
    for job in state.unfinished.values():
        assert job.status["state"] in UNFINISHED and job.id not in state.ended
        assert state.outcomes[job.id - 1] == ord(" ")
        assert (job.id in state.placed) == bool(job.attempt)
        awaited = state.dependencies.awaited.get(job.id, set())
        assert [bool(awaited), job.id in state.queue, bool(job.attempt)].count(True) == 1
        if job.status["state"] == "queued":
            assert awaited == state.unfinished.keys() & {*job.after, *job.after_any}
            assert not any(map(state.has_failed, job.after)), "it can no longer start"
        if job.attempt:
            assert job.attempt.pending_hosts, "its attempt is over"
            assert (job.status["state"] == "queued") == (job.attempt.phase == "prepare")
            for place in job.attempt.held_places:
                for slot in place.slots:
                    assert held.setdefault((place.host, slot), job.id) == job.id, "a shared GPU"
    assert held == state.queue.holders
    assert sum(state.counts().values()) == state.last_number


def _checked_apply(state, event, now):
    instructions = apply(state, event, now)
    _check(state)
    return instructions
