"""Asking processes for their stacks. `hook/_gpulaunch_responder.py` is the other side."""

from __future__ import annotations

import asyncio
import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ...base.debug import ignoring
from ...base.waiting import first, settle
from ...cluster.host import processes
from ...cluster.host.agent.attempt import Attempt
from ...cluster.host.agent.family import find_members
from ..messages import STACK_ANSWER_TIMEOUT, NoStack, ProcessStack, ThreadStack
from .dump import parse_dump
from .hook._gpulaunch_responder import FILE_PREFIX, SIGNAL

MOST_PROCESSES = 64
"""Of one rank or worker. The oldest are asked."""
_MOST_AT_ONCE = 64  # Each takes four of the agent's descriptors.
_LARGEST_ANSWERS = 2**20
_POLL_INTERVAL = 0.02
_FILE = re.compile(rf".*/{FILE_PREFIX}\.(\d+)\.(\d+)\.(\d+)\.(requests|answers)(?: \(deleted\))?")


class _Responder(NamedTuple):
    pid: int
    thread_id: int
    """The kernel's."""
    main_thread: int
    """As Python numbers threads."""
    requests: str
    answers: str
    has_signal: bool


class _Answer(NamedTuple):
    threads: list[ThreadStack]
    holds_gil: bool = False
    missing: NoStack | None = None


async def families(attempts: Sequence[Attempt]) -> list[list[int]]:
    """For each attempt that has started, the pids of all that lives of it, the oldest first."""
    found = await asyncio.to_thread(find_members, [each.family for each in attempts if each.family])
    return [[process.pid for process in members] for members in found]


async def ask_families(pids: Sequence[Sequence[int]], gil_wait: float) -> list[list[ProcessStack]]:
    room = asyncio.Semaphore(_MOST_AT_ONCE)

    async def ask(pid: int) -> ProcessStack:
        async with room:
            return await ask_process(pid, gil_wait)

    async def ask_family(family: Sequence[int]) -> list[ProcessStack]:
        stacks = await asyncio.gather(*map(ask, family[:MOST_PROCESSES]))
        return [each for each in stacks if each["threads"] or processes.inspect(each["pid"])]

    return await asyncio.gather(*map(ask_family, pids))


async def ask_process(pid: int, gil_wait: float) -> ProcessStack:
    """The GIL counts as held once the responder has waited `gil_wait` seconds for it."""
    launch = _read_launch(pid)
    state = _state(f"/proc/{pid}")
    answer = _Answer([], missing="stopped" if state in ("T", "t") else "no responder")
    responder = _find_responder(pid)
    if responder and answer.missing != "stopped":
        with ignoring(OSError):
            answer = await _ask_responder(responder, gil_wait)
    is_read = await first(launch, timeout=gil_wait)
    name = processes.read_text(f"/proc/{pid}/comm")
    command, inner_rank = launch.result() if is_read else ([name], None)
    return ProcessStack(
        pid=pid,
        command=command,
        threads=answer.threads,
        holds_gil=answer.holds_gil,
        is_in_kernel=state == _state(f"/proc/{pid}") == "D",
        missing=answer.missing,
        inner_rank=inner_rank,
    )


def _find_responder(pid: int) -> _Responder | None:
    links: dict[tuple[int, int, str], list[str]] = {}
    for link, target in processes.open_files(pid).items():
        # A fork that Python knows nothing of has its parent's files, and no responder.
        found = _FILE.fullmatch(target)
        if found and int(found[1]) == pid:
            links.setdefault((int(found[2]), int(found[3]), found[4]), []).append(link)
    for (thread_id, main_thread, role), answers in links.items():
        requests = links.get((thread_id, main_thread, "requests"))
        if role == "answers" and requests and _state(f"/proc/{pid}/task/{thread_id}"):
            has_signal = len(answers) > 1
            return _Responder(pid, thread_id, main_thread, requests[0], answers[0], has_signal)
    return None


async def _ask_responder(responder: _Responder, gil_wait: float) -> _Answer:
    with ExitStack() as files:
        requests, answers = (_open(files, link) for link in (responder.requests, responder.answers))
        if os.fstat(answers).st_size > _LARGEST_ANSWERS:
            os.ftruncate(answers, 0)
        start = os.fstat(answers).st_size

        def read() -> str:
            return os.pread(answers, _LARGEST_ANSWERS, start).decode("ascii", "replace")

        token = f"{os.urandom(8).hex()}\n"  # The responder repeats it after the stacks.
        os.write(requests, token.encode())
        deadline = time.monotonic() + STACK_ANSWER_TIMEOUT
        waited = 0.0
        thread = f"/proc/{responder.pid}/task/{responder.thread_id}"
        while waited < gil_wait:
            await asyncio.sleep(_POLL_INTERVAL)
            text = read()
            if token in text:
                return _Answer(parse_dump(text.partition(token)[0], responder.main_thread))
            state = _state(thread)
            if time.monotonic() > deadline or not state:
                return _Answer([], missing="silent")
            if state == "S":  # Or else it only waits for a CPU.
                waited += _POLL_INTERVAL

        if not (_find_responder(responder.pid) == responder and responder.has_signal):
            return _Answer([], holds_gil=True, missing="no signal")
        os.kill(responder.thread_id, SIGNAL)  # Linux hands it to that very thread.
        while time.monotonic() < deadline:
            before = read()
            await asyncio.sleep(_POLL_INTERVAL)
            is_whole = before == read() and _state(thread) != "R"
            threads = parse_dump(before, responder.main_thread) if is_whole else []
            if threads:
                return _Answer(threads, holds_gil=True)
        return _Answer([], holds_gil=True, missing="silent")


def _open(files: ExitStack, link: str) -> int:
    """Raises OSError if the descriptor has become another file since it was found."""
    found = os.open(link, os.O_PATH)
    files.callback(os.close, found)
    own_link = f"/proc/self/fd/{found}"
    if not _FILE.fullmatch(os.readlink(own_link)):
        raise FileNotFoundError
    fd = os.open(own_link, os.O_RDWR | os.O_NONBLOCK)
    files.callback(os.close, fd)
    return fd


def _state(folder: str) -> str:
    """A process's or thread's letter, as `ps` shows it. Empty if it has ended."""
    return processes.read_text(f"{folder}/stat").rpartition(")")[2][1:2]


def _read_launch(pid: int) -> asyncio.Future[tuple[list[str], int | None]]:
    """Its command and inner rank. Reading them hangs while a sick driver has locked its memory."""
    loop = asyncio.get_running_loop()
    launch = loop.create_future()

    def read() -> None:
        found = processes.command_line(pid), _inner_rank(pid)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(settle, launch, found)

    threading.Thread(target=read, daemon=True).start()
    return launch


def _inner_rank(pid: int) -> int | None:
    env = processes.environment(pid)
    is_inner = not env.get("TORCHELASTIC_RUN_ID", "gpulaunch-").startswith("gpulaunch-")
    rank = env.get("RANK", "")
    return int(rank) if is_inner and re.fullmatch("[0-9]{1,9}", rank) else None
