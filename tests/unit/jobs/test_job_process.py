"""One process of a job, with real little programs: what it is given, and how it is ended."""

import asyncio
import os
import signal
import sys

import pytest
from in_process import new_supervisor, wait_for
from made_up_jobs import make_assignment, make_request

from gpulaunch.base import timeouts
from gpulaunch.base.waiting import background
from gpulaunch.jobs.host.process import JobSupervisedProcess

SAVES = """
import os, signal, sys, time

def save(*_):
    print("saving", file=open("signals", "a"), flush=True)
    while not os.path.exists("gate"):
        time.sleep(0.01)
    open("saved", "w")
    sys.exit()

signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGINT, save)
open("ready", "w")
time.sleep(600)
"""
WRAPS = """
import signal, subprocess, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
subprocess.run(sys.argv[1:])
"""
SHORTEST_GRACE = 0.05


@pytest.fixture
async def start(tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "TERM", SHORTEST_GRACE)
    with new_supervisor(tmp_path) as supervisor:

        async def start(*command, **changes):
            attempt = {
                "job": 1,
                "attempt": 1,
                "spec": make_request(*command, **changes).as_json(),
                "places": [("a", ()), ("b", ())],
            }
            env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
            launch = {"rank": 0, "slots": [], "env": env, "defaults": {}}
            host = make_assignment("a", 0, tmp_path)
            process = JobSupervisedProcess(supervisor, host, attempt, launch, str(tmp_path))
            await process.wait_until_started()
            return process

        start.launcher = supervisor.launcher
        yield start


@pytest.fixture
def start_wrapped(start, tmp_path):
    """Starts a script that saves until the gate opens, from a wrapper that dies of any signal."""

    async def start_wrapped(**changes):
        python = sys.executable
        process = await start(python, "-c", WRAPS, python, "-c", SAVES, **changes)
        await wait_for((tmp_path / "ready").exists)
        return process

    return start_wrapped


@pytest.mark.parametrize("end", ["own grace", "longer grace", "ctrl-c", "killed wrapper"])
async def test_the_grace_belongs_to_all_of_its_processes(start_wrapped, tmp_path, end):
    process = await start_wrapped(grace=0 if end == "longer grace" else 600)
    if end == "ctrl-c":
        process.send_signal(signal.SIGINT)
    elif end == "killed wrapper":
        os.kill(process.pid, signal.SIGKILL)
    else:
        background(process.terminate(600 if end == "longer grace" else None))
    await wait_for(lambda: process.attempt.has_exited and (tmp_path / "signals").exists())
    await asyncio.sleep(4 * SHORTEST_GRACE)

    (tmp_path / "gate").touch()
    ended = await process.wait_until_ended()

    assert (tmp_path / "saved").exists() and not ended["was_killed"]
    assert (tmp_path / "signals").read_text() == "saving\n"


async def test_a_second_end_hurries_the_first_and_the_exit_says_so(start_wrapped, tmp_path):
    process = await start_wrapped(grace=600)
    patient = asyncio.create_task(process.terminate(None))
    await wait_for((tmp_path / "signals").exists)

    await asyncio.gather(process.terminate(0), patient)

    ended = await process.wait_until_ended()
    assert ended["was_stopped"] and ended["was_killed"]
    (log,) = (tmp_path / "logs").glob("job-1-*")
    assert "had to kill python" in log.read_text()


async def output_of(process):
    return (await process.wait_until_ended())["last_lines"]


async def test_it_starts_as_from_a_login(start, tmp_path):
    script = tmp_path / "without-first-line"
    script.write_text(
        'echo "$PWD|$LD_PRELOAD"; grep "Sig[IB]" /proc/self/status; ls /proc/$$/fd/[3-9]'
    )
    script.chmod(0o755)
    start.launcher.python["command_prefix"] = []
    lines = await output_of(await start("./without-first-line"))
    assert lines[0] == f"{tmp_path}|"
    assert [int(line.split()[1], 16) % 2**31 for line in lines[1:3]] == [0, 0]
    assert "No such file" in lines[3]
    assert await output_of(await start("printenv", "PWD")) == [str(tmp_path)]


@pytest.mark.parametrize(("mine", "is_kept"), [("gcc", True), ("python3", False)])
async def test_pythons_folder_goes_in_front_only_if_it_must(
    start, tmp_path, monkeypatch, mine, is_kept
):
    (tmp_path / mine).touch()
    monkeypatch.setenv("PATH", path := f"{tmp_path}:/usr/bin:/bin")
    start.launcher.use_python({"executable": "/usr/bin/python3", "command_prefix": []})
    (seen,) = await output_of(await start("printenv", "PATH"))
    assert seen == (path if is_kept else f"/usr/bin:{path}")


@pytest.mark.parametrize(("handling", "status"), [("1", 1), ("2", 0)])
async def test_a_rank_is_ended_once_nccl_has_given_up(start, monkeypatch, handling, status):
    monkeypatch.setattr("gpulaunch.jobs.host.process._NCCL_DUMP_TIMEOUT", 0)
    said = "[rank0]:[E1230 ProcessGroupNCCL.cpp:2395] failure detected by watchdog at work sequence"
    script = f"trap 'exit 0' TERM; echo '{said}'; sleep {600 if status else 1} & wait"
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling}
    ended = await (
        await start("sh", "-c", script, placement="per-host", env=env)
    ).wait_until_ended()
    assert (ended["exit_code"], ended["was_stopped"]) == (status, False)
    assert ("NCCL had given up" in ended["what"]) == bool(status)
