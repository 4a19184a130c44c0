"""File locks on a cluster's record. One command at a time changes it, and `stop` goes first."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import IO

from gpulaunch.base import timeouts
from gpulaunch.base.locks import try_lock
from gpulaunch.base.waiting import until
from gpulaunch.cluster.host.logs import GENERATED_NAME_PREFIX, GENERATED_NAMES_KEPT
from gpulaunch.cluster.state.directory import (
    cluster_names,
    directory_of,
    discard,
    is_generated_name,
    state_errors,
)
from gpulaunch.errors import Problem, StateError

from . import record as records
from .record import DamagedRecordError

logger = logging.getLogger(__name__)

_CHANGING = "lock"
_STOPPING = "stop.lock"
_OWNER = "owner.lock"
_POLL_INTERVAL = 0.1


@asynccontextmanager
async def change_lock(name: str) -> AsyncIterator[None]:
    """For `start`, `add` and `remove`. A `stop` cancels the block, which may then roll back."""
    with _open(name, _CHANGING) as changing, _open(name, _STOPPING) as stopping:
        with state_errors():
            if not try_lock(changing):
                what = f"another command is starting, changing or stopping cluster {name!r}"
                raise StateError(Problem("", what, "let it finish, or choose another --name"))
        try:
            async with asyncio.timeout(None) as scope:
                watching = asyncio.create_task(_cancel_for_stop(stopping, scope))
                try:
                    yield
                finally:
                    watching.cancel()
        except TimeoutError:
            if not scope.expired():
                raise
            what = f"`gpulaunch stop` was run for cluster {name!r} meanwhile"
            raise StateError(Problem("", what)) from None


@asynccontextmanager
async def stop_lock(name: str) -> AsyncIterator[None]:
    """For every stop. It waits for others to roll back, but nothing keeps it from its work."""
    with ExitStack() as files:
        with suppress(OSError):
            for each in (_STOPPING, _CHANGING):
                await _share(files.enter_context((directory_of(name) / each).open("w+")))
        yield


@contextmanager
def owner_lock(name: str) -> Iterator[None]:
    """Held by a `run` or a `Cluster` for as long as it lives, so that its death can be seen."""
    with _open(name, _OWNER) as file:
        with state_errors():
            try_lock(file, shared=True)
        yield


def generate_name() -> str:
    """A name for a cluster that was given none. Prunes the oldest ended records of such names."""
    ended = []
    for name in filter(is_generated_name, cluster_names(with_record=False)):
        with suppress(DamagedRecordError, OSError):
            record = records.load(name)
            if (record and record.is_over) or _has_lost_owner(name):
                ended.append((record.started if record else 0, name))
    for _, name in sorted(ended, reverse=True)[GENERATED_NAMES_KEPT - 1 :]:
        discard(name)
    return GENERATED_NAME_PREFIX + os.urandom(4).hex()


def _has_lost_owner(name: str) -> bool:
    with (directory_of(name) / _OWNER).open("r+") as file:
        return try_lock(file)


def _open(name: str, lock: str) -> IO[str]:
    with state_errors():
        directory_of(name).mkdir(mode=0o700, parents=True, exist_ok=True)
        return (directory_of(name) / lock).open("w+")


async def _share(file: IO[str]) -> None:
    if not try_lock(file, shared=True):
        logger.debug("waiting for %s", file.name)
        await until(lambda: try_lock(file, shared=True), timeouts.ROLLBACK)


async def _cancel_for_stop(stopping: IO[str], scope: asyncio.Timeout) -> None:
    while try_lock(stopping):
        fcntl.flock(stopping, fcntl.LOCK_UN)
        await asyncio.sleep(_POLL_INTERVAL)
    scope.reschedule(0)
