"""The supervisor and the lease, in this process and with real little programs."""

import asyncio
import os
import signal
import subprocess

import pytest
from in_process import PATIENCE, new_supervisor, wait_for
from lab import wait_until

from gpulaunch.base import timeouts
from gpulaunch.base.run_id import RunId
from gpulaunch.cluster.host import processes, sweep
from gpulaunch.cluster.host.agent import supervisor as supervision
from gpulaunch.cluster.host.agent.family import Family
from gpulaunch.cluster.host.agent.lease import Lease
from gpulaunch.cluster.host.agent.supervisor import SupervisedProcess, restart_pause
from gpulaunch.cluster.messages import process_spec


@pytest.fixture
async def supervisor(tmp_path):
    with new_supervisor(tmp_path) as supervisor:
        yield supervisor


def supervise(supervisor, script="", **fields):
    usual = {"command": ["sh", "-c", script], "env": supervisor.launcher.command_env({})}
    return SupervisedProcess(supervisor, process_spec("p", **usual | fields))


@pytest.mark.parametrize(
    ("script", "state", "code", "reason"),
    [
        ("true", "succeeded", 0, "exited with status 0"),
        ("exit 3", "failed", 3, "exited with status 3"),
        ("kill -KILL $$", "failed", -9, "was killed by SIGKILL"),
    ],
)
async def test_a_process_can_succeed_or_fail(supervisor, script, state, code, reason):
    process = supervise(supervisor, script)
    await process.task
    status = process.status()
    assert (status["state"], status["exit_code"], status["reason"]) == (state, code, reason)


async def test_a_command_gets_its_grace_even_before_its_start_is_known(supervisor, tmp_path):
    script = "trap 'touch saved; exit' TERM; touch ready; while :; do sleep 0.01; done"
    process = supervise(supervisor, script)
    while not (process.attempt and process.attempt.family):
        await asyncio.sleep(0)
    wait_until((tmp_path / "ready").exists, "its start")  # The event loop stands still meanwhile.
    assert not process.attempt.is_ready
    await process.close(PATIENCE)
    assert (tmp_path / "saved").exists()


async def test_it_runs_in_the_workloads_environment(supervisor):
    process = supervise(supervisor, 'echo "$WRAPPED ${PATH%%:*}"')
    await process.task
    assert process.log.last_lines() == ["yes /workload/bin"]


async def test_one_that_was_never_ready_fails(supervisor, tmp_path):
    supervisor.launcher.assignment["workdir"] = str(tmp_path / "absent")
    process = supervise(supervisor, "true", restart=True)
    await process.task
    assert process.state == "failed"
    assert process.reason == f"could not be started: {tmp_path}/absent: No such file or directory"


async def test_one_that_was_ever_ready_is_tried_until_the_cause_has_gone(
    supervisor, tmp_path, monkeypatch
):
    monkeypatch.setattr(supervision, "restart_pause", lambda crashes, failed_starts: 0)
    process = supervise(supervisor, "test -e mended && exec sleep 600", restart=True)
    await wait_for(lambda: process.status()["restarts"] > 20)
    assert "times in a row" in process.status()["last_end"]

    supervisor.launcher.assignment["workdir"] = str(tmp_path / "later")  # Now it cannot start.
    await wait_for(lambda: process.failed_starts > 20)
    await process.restart("was asked to restart")  # Which must not forget that it was ready.
    await wait_for(lambda: process.failed_starts > 1)
    assert process.state == "restarting" and "could not be started" in process.reason

    (tmp_path / "later").mkdir()
    (tmp_path / "later/mended").touch()
    await wait_for(lambda: process.state == "running" and not process.failed_starts)


async def test_what_cannot_be_run_fails_with_the_reason(supervisor):
    for command, why in (["a\0b"], "null"), (["sh"], "No such file"):
        process = supervise(supervisor, command=command, env={"PATH": "/absent"})
        await process.task
        assert process.reason.startswith("could not be started: ") and why in process.reason


async def test_a_directory_that_hangs_holds_up_only_its_own_process(supervisor, monkeypatch):
    chdir = os.chdir
    monkeypatch.setattr(
        os, "chdir", lambda path: signal.pause() if path == "/hung" else chdir(path)
    )
    reader, writer = os.pipe()
    stuck, other = supervise(supervisor, "true", workdir="/hung"), supervise(supervisor, "true")

    await other.task
    os.close(writer)
    assert os.read(reader, 1) == b""  # So the stuck one has kept no file of the agent's open.
    os.close(reader)
    assert (stuck.state, other.state) == ("starting", "succeeded")

    await stuck.close(0)
    assert (stuck.state, stuck.attempt.descendants()) == ("stopped", [])


async def test_a_command_can_be_a_service_that_is_waited_for_and_closed(supervisor):
    script = "trap 'echo closing; exit' TERM; echo open; while :; do sleep 0.02; done 2>&-"
    service = supervise(supervisor, script, role="service", restart=True)
    assert supervisor.managed() == [service]
    await wait_for(service.log.last_lines)
    await supervisor.close("service", 60)
    assert (service.state, service.log.last_lines()) == ("stopped", ["open", "closing"])


def test_a_stranger_whose_group_has_the_number_of_an_ended_leader_is_no_member():
    family = Family(sweep.new_tag(RunId("unit", "1")), leader=0)
    family.note_exit_of_leader()
    ended = processes.ticks_since_boot()
    wait_until(lambda: processes.ticks_since_boot() > ended + 1, "the next clock tick")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        family.leader = stranger.pid  # As if the pids had wrapped.
        assert family.members() == []


async def test_a_descendant_without_a_tag_is_found_by_its_group(supervisor):
    script = "ulimit -S -x unlimited; sleep 600 & echo $!"
    process = supervise(supervisor, command=["bash", "-c", script])
    await process.task
    assert not processes.inspect(int(process.log.last_lines()[0]))


def test_pauses_are_short_after_work_has_killed_it_and_always_capped():
    assert restart_pause(1, 0) == 0
    assert sum(restart_pause(crashes, 0) for crashes in range(1, 17)) < 1
    pauses = [restart_pause(n, n) for n in (1, 2, 3, 50, 10**6)]
    assert pauses == [0.25, 0.5, 1, timeouts.LONGEST_RESTART_PAUSE, timeouts.LONGEST_RESTART_PAUSE]
    assert restart_pause(10**6, 0) == timeouts.LONGEST_RESTART_PAUSE


async def test_a_lease_runs_out_unless_it_is_for_ever():
    ended = {"short": [], "endless": []}
    leases = {name: Lease(reasons.append) for name, reasons in ended.items()}
    for lease in leases.values():
        lease.set(0.01, "the start timed out")
    leases["short"].set(0.05, "its lease ran out")
    leases["endless"].set(None, "its lease ran out")
    leases["endless"].renew()  # A renewal that arrives after the commit.

    await wait_for(lambda: ended["short"])

    assert ended == {"short": ["its lease ran out"], "endless": []}


async def test_a_lease_ends_with_its_connection_until_the_agent_may_detach():
    lease = Lease((reasons := []).append)
    lease.connection_closed()
    lease.ends_with_connection = False
    lease.connection_closed()
    assert reasons == ["the command that started it is gone"]
