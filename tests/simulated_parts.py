"""What `simulation` has in place of processes, connections and disks."""

import asyncio

from gpulaunch.jobs.messages import unrun_exit


class Process:
    """Stands in for a `JobSupervisedProcess`. It runs until the test or a signal ends it."""

    streams = None

    def __init__(self, simulation, supervisor, host, attempt, launch, workdir):
        self.job, self.attempt, self.rank = attempt["job"], attempt["attempt"], launch["rank"]
        self.host = host["host"]
        self.launch = attempt
        self.run = simulation.run
        self.spec = {"env": launch["defaults"] | launch["env"]}
        self.pid = 2**30 + len(simulation.processes)  # No real process has such a number.
        self.ignores_sigterm = False
        self.ended = None
        self._has_ended = asyncio.Event()
        self._was_stopped = False
        self._grace = attempt["grace"]
        for other in (each for each in simulation.processes if each.run == self.run):
            if other.job == self.job and other.attempt == self.attempt:
                assert other.rank != self.rank, f"job {self.job} was started twice"
            elif other.job == self.job:
                assert not other.is_alive, f"two attempts of job {self.job} overlap"
        simulation.processes.append(self)

    @property
    def is_alive(self):
        return not self.ended

    def exit(self, exit_code, **more):
        if self.is_alive:
            self.ended = unrun_exit(exit_code, f"exited with {exit_code}", self._was_stopped) | more
            self._has_ended.set()

    async def wait_until_started(self):
        pass

    async def wait_until_ended(self):
        await self._has_ended.wait()
        return self.ended

    async def terminate(self, grace):
        self._was_stopped |= self.is_alive
        if self.ignores_sigterm:
            await asyncio.sleep(self._grace if grace is None else grace)
        self.exit(137 if self.ignores_sigterm else 143)


class Socket:
    """One end of a connection, as a `StreamWriter`. As with TCP, an outage only delays."""

    def __init__(self, simulation, agent):
        self.simulation, self.agent = simulation, agent
        self.reader = asyncio.StreamReader()
        self.transport = self
        self.other = None
        self.is_closed = False
        self._under_way = []
        agent.sockets.append(self)

    def write(self, data):
        self._send(data)
        is_between_hosts = self.agent is not self.other.agent
        is_repeatable = any(op in data for op in (b"_attempt", b"save_stacks"))
        chance = self.simulation.chance
        if is_between_hosts and is_repeatable and chance.random() < self.simulation.repeats:
            asyncio.get_running_loop().call_later(chance.randrange(4), self._send, data)

    async def drain(self):
        pass

    def abort(self):
        self._send(b"")
        self.is_closed = True
        self.reader.feed_eof()

    def deliver(self):
        is_cut = self.agent.host.is_cut_off or self.other.agent.host.is_cut_off
        while self._under_way and (self.agent is self.other.agent or not is_cut):
            data = self._under_way.pop(0)
            if data and not self.other.is_closed:
                self.other.reader.feed_data(data)
            elif not data:
                self.other.reader.feed_eof()

    def _send(self, data):
        if not self.is_closed:
            self._under_way.append(data)
            self.deliver()


def socket_pair(simulation, one, other):
    ends = Socket(simulation, one), Socket(simulation, other)
    ends[0].other, ends[1].other = ends[1], ends[0]
    return ends


class Disk:
    """Stands in for a `FileThread`."""

    is_hung = False

    async def run(self, directory, work):
        return work()
