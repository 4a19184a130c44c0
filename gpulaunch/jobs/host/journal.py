"""One start's jobs on the master's disk: the journal of its events, and the archive.

The journal's first line is a `checkpoint`, and each further one an event's time, name and fields.
When it has grown, a new journal takes its place, and the jobs that have ended move to the archive.
So neither the agent's memory nor the time to read the journal grows with the history. The files
hold whole requests, with the values of `--env`, so only their owner can read them.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

from ...base.debug import logger
from ...base.disk import FileThread
from ...base.rpc import describe_os_error
from ...cluster.host import rundir
from . import checkpoint
from .events import Event
from .job import QueuedJob
from .state import QueueState
from .transitions import apply

FILE = "journal.jsonl"
RECENT = 20
"""So many of the last jobs that have ended stay in memory, for the status."""
_GROWTH = 2**20
"""Bytes of events after which a journal is replaced, beyond twice the size of its checkpoint."""
_MOST_ENDED = 1000
"""Ended jobs in memory after which it is replaced too, since one event can end thousands."""
_JOBS_PER_FILE = 200
_EVENTS = {each.__name__: each for each in get_args(Event)}


class Journal:
    """Stores a state's events. What a full or hung disk refuses goes with the next `flush`."""

    def __init__(self, directory: Path, state: QueueState) -> None:
        self.fault: str | None = None
        """Why the last flush has failed."""
        self._path = directory / FILE
        self._state = state
        self._thread = FileThread()  # Its own, so that logs never wait for an fsync.
        self._unwritten: list[bytes] = []
        self._size = 0
        self._size_limit = 0

    def add(self, event: Event, now: float) -> None:
        self._unwritten.append(_line([now, type(event).__name__, vars(event)]))

    async def flush(self, is_durable: bool, is_last: bool = False) -> None:
        """Store all events so far, or set `fault`. Durable ones outlast a power cut."""
        if self._thread.is_hung:
            self.fault = f"{self._path}: the disk does not answer"
            return
        count = len(self._unwritten)
        is_durable |= bool(self.fault)  # What has failed may have had to be.
        is_crowded = len(self._state.ended) > max(_MOST_ENDED, len(self._state.unfinished))
        try:
            if self._size >= self._size_limit or is_crowded or is_last:
                await self._begin_anew()
            elif count or is_durable:
                await self._append(b"".join(self._unwritten), is_durable)
        except OSError as error:
            self.fault = describe_os_error(error)
        else:
            self.fault = None
            del self._unwritten[:count]

    async def _append(self, data: bytes, is_durable: bool) -> None:
        def write() -> None:
            with open(self._path, "r+b") as file:
                file.seek(position)  # Over whatever part of this a failed write has left.
                file.write(data)
                file.flush()
                if is_durable:
                    os.fdatasync(file.fileno())

        position = self._size
        try:
            await self._thread.run(self._path, write)
        except FileNotFoundError:
            self._size_limit = 0
            raise
        self._size += len(data)

    async def _begin_anew(self) -> None:
        def write() -> None:
            directory = self._path.parent
            directory.parent.mkdir(0o700, parents=True, exist_ok=True)
            directory.mkdir(0o700, exist_ok=True)
            for path, lines in archived.items():
                with open(path, "ab", opener=rundir.open_private) as f:
                    f.write(b"\n" + b"".join(lines))  # That ends what a full disk left of a line.
                    f.flush()
                    os.fdatasync(f.fileno())
            rundir.write_private(self._path, first_line, durable=True)
            for each in (directory, *directory.parents[:2]):
                rundir.sync_to_disk(each)

        ended = list(self._state.ended.values())
        moving = {job.id: job.status for job in ended[:-RECENT]}
        archived: dict[Path, list[bytes]] = {}
        for job in ended[:-RECENT]:
            line = b"%d\t%s\t" % (job.id, _name_key(job.status["name"])) + _line(job.as_json())
            archived.setdefault(_archive_path(self._path.parent, job.id), []).append(line)
        first_line = _line(checkpoint.dump(self._state, ended[-RECENT:]))
        self._size_limit = 0  # After a failure, it is not known which journal is in place.
        await self._thread.run(self._path, write)
        self._size = len(first_line)
        self._size_limit = 3 * self._size + _GROWTH
        for number, status in moving.items():
            if number in self._state.ended and self._state.ended[number].status is status:
                del self._state.ended[number]  # Unless it was retried meanwhile.


def read_state(directory: Path) -> QueueState:
    """The state after the journal's events. These end at a line that a power cut has torn."""
    try:
        first_line, *lines = (directory / FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return QueueState()
    state = checkpoint.load(json.loads(first_line))
    for line in lines:
        try:
            time, name, fields = json.loads(line)
        except ValueError:
            logger.debug("%s ends in a torn line", directory / FILE)
            break
        apply(state, _EVENTS[name](**fields), time)
    return state


def read_archived(directory: Path, numbers: Collection[int]) -> dict[int, QueuedJob]:
    """Those of these jobs that the archive has. A job's later line replaces its earlier ones."""
    jobs = {}
    for path in {_archive_path(directory, number) for number in numbers}:
        for number, _, content in _entries(_read(path)):
            if number in numbers:
                with suppress(ValueError):  # A torn line, whose job the journal still has.
                    jobs[number] = QueuedJob.from_json(json.loads(content))
    return jobs


def find_archived(directory: Path, name: str, last_number: int) -> Iterator[set[int]]:
    """The numbers of the archived jobs of that name, in lots from the latest back."""
    key = _name_key(name)
    for number in range(last_number - last_number % _JOBS_PER_FILE, -1, -_JOBS_PER_FILE):
        content = _read(_archive_path(directory, number))
        if b"\t%s\t" % key in content:
            yield {number for number, each, _ in _entries(content) if each == key}


def _entries(content: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each line of the archive is a job's number, name and JSON, with tabs between them."""
    for line in content.split(b"\n"):
        with suppress(ValueError):
            number, name, job = line.split(b"\t")
            yield int(number), name, job


def _archive_path(directory: Path, number: int) -> Path:
    return directory / f"ended-{number - number % _JOBS_PER_FILE}.tsv"


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _name_key(name: str) -> bytes:
    return json.dumps(name).encode()


def _line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
