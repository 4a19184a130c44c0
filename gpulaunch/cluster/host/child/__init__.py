"""What the agent's Python children run, whatever their workload.

Forked or started afresh, a child begins in `run_child`, learns its spec from the agent, and awaits
the spec's entry point: `async def function(spec, context, agent)`.
"""

from __future__ import annotations

import asyncio
import atexit
import ctypes
import os
import random
import socket
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module, invalidate_caches
from typing import Any, NoReturn

from ....base import timeouts
from ....base.rpc import Peer
from ...calls import PARENT
from ...messages import ChildContext, ChildSetup, ProcessSpec
from .. import sweep
from ..activation import CODE_VARIABLE, prepend_path
from . import watchdog

_PR_SET_NAME = 15


def run_child(connection: socket.socket) -> NoReturn:
    asyncio.run(_run(connection))


def load_entry_point(name: str) -> Any:
    """The function `module:function`, whose module is named from the top package."""
    module, _, function = name.partition(":")
    return getattr(import_module(f"....{module}", __name__), function)


async def _run(connection: socket.socket) -> NoReturn:
    # Never returns to asyncio.run, which would wait for threads that are still in a task.
    status = 1
    try:
        agent = await Peer.over_socket(connection)
        setup = await greet(agent)
        if setup:
            await _run_entry_point(setup["spec"], setup["context"], agent, connection)
            status = 0
    except BaseException as error:
        # A workload may wrap it in "failed to start", but the last lines of a log should say why.
        traceback.print_exception(error.__cause__ or error)
    _exit(status)


async def greet(agent: Peer) -> ChildSetup | None:
    """What this process is to be. None if it is no longer wanted."""
    with suppress(ConnectionError):
        return await PARENT.client(agent).hello(os.getpid())
    return None


async def _run_entry_point(
    spec: ProcessSpec, context: ChildContext, agent: Peer, connection: socket.socket
) -> None:
    assert spec["entry_point"]
    feature = spec["entry_point"].partition(".")[0]
    set_up_process(spec, context, f"{feature}-{spec['log']}")
    if spec["start_method"] != "agent":
        _add_users_modules(context)
    watchdog.watch_agent(agent, connection, context["silence_timeout"])
    await load_entry_point(spec["entry_point"])(spec, context, agent)


def _add_users_modules(context: ChildContext) -> None:
    sys.path[:0] = context["python_path"]
    # A task's subprocess must find the same modules.
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = ":".join([*context["python_path"], *inherited])
    if context["code"]:
        os.environ[CODE_VARIABLE] = context["code"]
        prepend_path(os.environ, "GIT_CEILING_DIRECTORIES", os.path.dirname(context["code"]))
    sys.path.append(context["workdir"])  # Last, so that a stray ~/random.py is harmless.
    invalidate_caches()


def set_up_process(spec: ProcessSpec, context: ChildContext, title: str) -> None:
    """Devices and CPUs come first: no thread exists yet, and CUDA has not been touched."""
    os.environ.update(spec["env"])
    if spec["cpus"]:
        os.sched_setaffinity(0, spec["cpus"])
    sweep.set_tag(context["tag"])
    ctypes.CDLL(None).prctl(_PR_SET_NAME, title.encode(), 0, 0, 0)
    os.chdir(context["workdir"])
    # Or every fork would draw the same numbers.
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _exit(status: int) -> NoReturn:
    """Run exit handlers, but skip tearing down the interpreter, which would copy every page."""
    handlers = threading.Thread(target=atexit._run_exitfuncs, daemon=True)
    handlers.start()
    handlers.join(timeouts.EXIT_HANDLERS)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
