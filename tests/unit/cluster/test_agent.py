"""A whole agent, in a process of its own and without any workload."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from in_process import PATIENCE, wait_for

from gpulaunch.base.rpc import Peer
from gpulaunch.base.run_id import RunId
from gpulaunch.base.timeouts import Deadline
from gpulaunch.cluster.calls import LIFECYCLE
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.lookup import PythonLookup
from gpulaunch.cluster.host import processes
from gpulaunch.hostfile import Host
from gpulaunch.transport import Connector, LoginOptions

PYTHON = {"executable": sys.executable}
WARMUP = {"defaults": {}, "env": {}, "worker_env": {}, "preloader": "", "imports": None}
WITH_A_BUG_IN_THE_LEASE = """
import socket, sys
from pathlib import Path
from gpulaunch.cluster.host.agent import agent, lease, run_agent

async def watch(self, reason):
    raise KeyError("a bug")

lease.Lease._watch = watch
agent.Log.event = lambda self, text, alarm=False: print(text, flush=True)
run_agent(Path(sys.argv[1]), socket.socket(fileno=0), {})
"""


async def test_a_task_that_fails_is_logged_and_stops_the_agent(tmp_path):
    (tmp_path / "run").mkdir(0o700)
    ours, theirs = socket.socketpair()
    env = os.environ | {processes.MARKER: processes.marker(RunId("unit", os.urandom(4).hex()))}
    command = [sys.executable, "-c", WITH_A_BUG_IN_THE_LEASE, tmp_path / "run"]
    with theirs:
        agent = subprocess.Popen(
            command, stdin=theirs, stdout=subprocess.PIPE, env=env, start_new_session=True
        )
    peer = await Peer.over_socket(ours)
    await LIFECYCLE.client(peer).warm_up(PYTHON, WARMUP, 10 * PATIENCE)

    await wait_for(lambda: agent.poll() is not None)

    log = agent.communicate()[0].decode()
    assert "in watch\n" in log
    assert "KeyError: 'a bug'\nstopping: its agent had an internal error" in log
    assert log.endswith("the agent has failed\n")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("has_variables", [True, False], ids=["a fork", "a new interpreter"])
async def test_an_agent_shows_its_cluster_in_proc_and_ends_with_its_login(tmp_path, has_variables):
    """A fork has no room for its marker where its gateway was given no variables."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec env {"" if has_variables else "-i"} {sys.executable} "$@"')
    python.chmod(0o755)
    run = RunId("unit", os.urandom(4).hex())
    async with Connector(LoginOptions()) as connector:
        lookup = PythonLookup(python=str(python))
        host = await HostConnection.open(connector, "a", Host("localhost"), lookup, Deadline(60))
        await host.gateway().launch_agent(run, PYTHON, WARMUP, PATIENCE, 0)
        status = await host.agent(run).snapshot()
        agent = psutil.Process(status["pid"])

        assert agent.cmdline()[-4:-1] == [status["directory"], "agent", "unit"]
        assert processes.run_of(agent.pid) == run
        assert os.getsid(agent.pid) == agent.pid
        await host.close()

    await wait_for(lambda: not processes.inspect(agent.pid))
    assert not os.path.exists(status["directory"])
