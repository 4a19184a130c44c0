"""Real processes are asked for their stacks, and come to no harm."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from in_process import PATIENCE, wait_for

import gpulaunch
from gpulaunch.cluster.host import processes
from gpulaunch.stacks.host import ask
from gpulaunch.stacks.host.nccl import ask_nccl

PRELUDE = """\
import ctypes, faulthandler, os, signal, subprocess, sys, threading, time

def wait(libc=ctypes.CDLL(None)):
    "One system call, which a signal would cut short with -1."
    events = (ctypes.c_int * 2)(0, 1)
    poll = libc.poll
    print(os.getpid(), flush=True)
    print("poll gave", poll(events, 1, -1), flush=True)

def hold_gil():
    wait(ctypes.PyDLL(None))

"""
NCCL = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
with server.accept()[0] as client, client.makefile() as lines:
    for reply in "SERVER PROTOCOL 2", "OK":
        heard = lines.readline()
        client.sendall(f"{reply}\\n".encode())
    client.sendall(f"{heard}{lines.readline()}".encode())
"""


def copy_hook(folder):
    """The responder writes into its own folder, as it may in a run directory."""
    for feature in ("stacks", "jobs"):
        hook = Path(feature, "host/hook")
        copy = shutil.copytree(Path(gpulaunch.__file__).parent / hook, folder / "run" / hook)
    return copy


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a script with the hook, and returns once it has printed a number."""
    monkeypatch.setattr(ask, "STACK_ANSWER_TIMEOUT", PATIENCE)
    hook, started = copy_hook(tmp_path), []

    def start(script, python=(sys.executable,), prelude=PRELUDE, **env):
        (tmp_path / "main.py").write_text(prelude + textwrap.dedent(script))
        process = subprocess.Popen(
            [*python, "main.py"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": f"{hook}:{tmp_path}/lib", **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        process.number = int(process.stdout.readline())
        return process

    yield start
    for process in started:
        with process:
            process.kill()


def finish(process):
    process.stdin.close()
    return process.stdout.read(), process.wait()


async def stack_of(process, gil_wait=PATIENCE):
    """Once its main thread sleeps."""
    pid = process.number
    await wait_for(lambda: ask._state(f"/proc/{pid}") in ("S", "T"))
    return await ask.ask_process(pid, gil_wait)


def functions(stack, thread=0):
    return [frame["function"] for frame in stack["threads"][thread]["frames"]]


async def test_all_threads_are_shown_and_no_system_call_is_cut_short(start):
    process = start("""
        def größe(): is_up.set() or time.sleep(600)
        is_up = threading.Event()
        threading.Thread(target=größe, daemon=True).start()
        is_up.wait()
        wait()
        print(threading.active_count())
    """)
    for stack in await asyncio.gather(stack_of(process), stack_of(process)):
        assert functions(stack) == ["wait", "<module>"] and "größe" in functions(stack, 1)
        assert [each["is_main"] for each in stack["threads"]] == [True, False]
    assert finish(process) == ("poll gave 1\n2\n", 0)


async def test_the_main_thread_is_found_among_more_than_faulthandler_shows(start):
    process = start("""
        for _ in range(120):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        wait()
    """)
    stack = await stack_of(process)
    assert stack["threads"][0]["is_main"] and functions(stack) == ["wait", "<module>"]


async def test_a_process_that_holds_the_gil_answers_again_and_again(start):
    process = start("hold_gil()")
    for _ in range(2):
        stack = await stack_of(process, 0.05)
        assert stack["holds_gil"] and functions(stack) == ["wait", "hold_gil", "<module>"]
    assert finish(process) == ("poll gave 1\n", 0)


async def test_a_busy_process_survives_being_asked_many_times(start):
    """faulthandler's signal alone crashes this one within a few dumps."""
    process = start("""
        def churn(depth):
            return list(map(eval("lambda n: churn(n)"), [depth - 1])) if depth else 0
        def work():
            while True: churn(30)
        threading.Thread(target=work, daemon=True).start()
        wait()
    """)
    for _ in range(20):
        assert (await stack_of(process))["threads"]
    assert finish(process) == ("poll gave 1\n", 0)


@pytest.mark.parametrize(
    "install",
    [
        "signal.signal(signal.SIGURG, lambda *_: print('its own handler ran'))",
        "faulthandler.register(signum=signal.SIGURG)",
    ],
)
async def test_a_scripts_own_handler_is_never_run(start, install):
    process = start(f"{install}\nhold_gil()")
    assert (await stack_of(process, 0.05))["missing"] == "no signal"
    assert finish(process) == ("poll gave 1\n", 0)
    assert functions(await stack_of(start(f"{install}\nwait()"))) == ["wait", "<module>"]


CLOSED_BY_TWO_THREADS = """
responder = sys.modules["_gpulaunch_responder"]

def fstat_that_lets_another_thread_close(fd, fstat=os.fstat):
    os.fstat = fstat
    found = fstat(fd)
    responder._close_files()
    return found

wait()
os.fstat = fstat_that_lets_another_thread_close
"""


def test_a_script_exits_cleanly_while_the_responder_is_closing_its_files(start):
    assert finish(start(CLOSED_BY_TWO_THREADS)) == ("poll gave 1\n", 0)


async def test_a_program_that_has_taken_pythons_place_gets_no_signal(start):
    process = start("""os.execlp("sh", "sh", "-c", "trap 'echo got it' URG; echo $$; read x; :")""")
    stack = await stack_of(process, 0.05)
    assert (stack["missing"], stack["command"][0]) == ("no responder", "sh")
    assert finish(process) == ("", 0)


async def test_files_in_the_responders_place_are_neither_written_nor_closed(start, tmp_path):
    process = start("""
        os.closerange(3, 100)
        files = [os.open("mine", os.O_RDWR | os.O_CREAT) for _ in range(70)]
        if not os.fork():
            os._exit(not all(map(os.fstat, files)))
        assert os.wait()[1] == 0
        hold_gil()
    """)
    assert (await stack_of(process, 0.05))["missing"] == "no responder"
    assert finish(process) == ("poll gave 1\n", 0)
    assert (tmp_path / "mine").read_text() == ""


async def test_a_fork_has_its_own_stack_and_gives_no_warning(start, tmp_path):
    process = start("""
        count = lambda: os._exit(len(os.listdir("/proc/self/task")))
        assert subprocess.call("true", preexec_fn=count) == 1
        def child(): wait()
        os.wait() if os.fork() else child()
    """)
    assert functions(await stack_of(process)) == ["wait", "child", "<module>"]
    assert finish(process) == ("poll gave 1\n", 0)
    assert not list((tmp_path / "hook").glob("gpulaunch-*"))


async def test_a_stopped_process_is_not_waited_for(start):
    process = start("wait()")
    process.send_signal(signal.SIGSTOP)
    await wait_for(lambda: ask._state(f"/proc/{process.pid}") == "T")
    assert (await stack_of(process))["missing"] == "stopped"


async def test_a_command_line_that_cannot_be_read_does_not_hold_up_the_agent(start, monkeypatch):
    process, is_unlocked = start("hold_gil()"), threading.Event()
    monkeypatch.setattr(processes, "command_line", lambda pid: is_unlocked.wait())
    stack = await stack_of(process, 0.05)
    is_unlocked.set()
    assert stack["threads"] and stack["command"] == [os.path.basename(sys.executable)]


async def test_the_hook_can_be_switched_off(start):
    process = start("wait()", _GPULAUNCH_NO_STACK="1")
    assert (await stack_of(process))["missing"] == "no responder"
    assert os.listdir(f"/proc/{process.pid}/task") == [str(process.pid)]


@pytest.mark.parametrize(
    ("own", "output"),
    [
        ("VALUE = 7", "7 False\n"),
        ("import absent_module", "No module named 'absent_module'"),
    ],
)
def test_the_users_sitecustomize_runs_as_it_would_have(tmp_path, own, output):
    hook = copy_hook(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(own)
    script = f"import sys; print(sys.modules['sitecustomize'].VALUE, '{hook}' in sys.path)"
    env = {**os.environ, "PYTHONPATH": f"{hook}:{tmp_path}"}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert output in result.stdout + result.stderr


async def test_nccl_is_asked_only_where_the_job_itself_listens(start):
    process = start(NCCL, prelude="")
    address = f"127.0.0.1:{process.number}"
    assert await ask_nccl(address, [os.getpid()]) is None
    assert await ask_nccl("", [process.pid]) is None
    answer = await ask_nccl(address, [process.pid])
    assert answer == {"port": process.number, "text": "TIMEOUT 1\nVERBOSE STATUS\n"}
    await wait_for(lambda: not processes.inspect(process.pid))


async def test_a_silent_nccl_is_given_up(monkeypatch):
    monkeypatch.setattr("gpulaunch.stacks.host.nccl._NCCL_GREETING_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert await ask_nccl(f"localhost:{port}", [os.getpid()]) == {"port": port, "text": ""}
