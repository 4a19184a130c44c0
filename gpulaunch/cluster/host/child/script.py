"""`python script.py` and `python -m module` in a fork, made to behave as a fresh interpreter."""

from __future__ import annotations

import asyncio
import builtins
import os
import runpy
import socket
import sys
import types
from collections.abc import Mapping
from importlib import import_module, invalidate_caches
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from ....base.rpc import Peer
from ...messages import ChildSetup
from . import greet, set_up_process
from .pre_import import set_at_import, why_fresh

_HOOK = "_gpulaunch_hook"
"""The module on the script's PYTHONPATH that a fresh interpreter's `sitecustomize` would start."""


def run_script(connection: socket.socket) -> NoReturn:
    """Ends by raising SystemExit, so that threads, `atexit` and finalizers have their turn."""
    loop = asyncio.new_event_loop()  # Not asyncio.run, which would leave its mark on the script.
    setup = loop.run_until_complete(_greet(connection))
    loop.close()
    if not setup:
        os._exit(1)
    command = setup["spec"]["command"]
    env = setup["spec"]["env"]
    # Of the fork server's path, the run directory and its own PYTHONPATH are not the script's.
    installed = sys.path[1 + len(_python_path(os.environ)) :]
    set_up_process(setup["spec"], setup["context"], "python")
    os.environ.update(set_at_import)
    arguments = command[2:] if command[1] == "-u" else command[1:]
    first = os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))
    sys.path[:] = [*_python_path(env), *installed]
    import_module(_HOOK).start()
    sys.path.insert(0, first)
    folders = sys.path[: sys.path.index(installed[0])]  # Editable installs may have come last.
    if remark := why_fresh(arguments, env, folders):
        print(f"[gpulaunch] this job gets a fresh interpreter, since {remark}", file=sys.stderr)
        os.execv(sys.executable, [sys.executable, *command[1:]])

    sys.orig_argv = list(command)
    invalidate_caches()
    try:
        _run_as_main(arguments)
    except (Exception, KeyboardInterrupt) as error:
        _hide_own_frames(error)
        raise
    sys.exit(0)


async def _greet(connection: socket.socket) -> ChildSetup | None:
    agent = await Peer.over_socket(connection)
    setup = await greet(agent)
    agent.close()
    await asyncio.wait([agent.closed])
    await asyncio.sleep(0)  # For the socket to be closed.
    return setup


def _python_path(env: Mapping[str, str]) -> list[str]:
    """The folders that PYTHONPATH puts on `sys.path`."""
    folders = env["PYTHONPATH"].split(":") if env.get("PYTHONPATH") else []
    return list(dict.fromkeys(map(os.path.abspath, folders)))


def _run_as_main(arguments: list[str]) -> None:
    # The old one is frozen for the collector, so a file in it would not be flushed at the exit.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # multiprocessing's name for it.
        sys.modules["__mp_main__"] = module
    main = vars(module)
    main.update(__builtins__=builtins, __annotations__={})
    if arguments[0] == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]  # As -m does.
    else:
        sys.argv[:] = arguments
        path = os.path.join(os.getcwd(), arguments[0])
        loader = SourceFileLoader("__main__", path)
        main.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main)


def _hide_own_frames(error: BaseException) -> None:
    """Have the interpreter print only the script's part of this error's traceback."""
    frames = error.__traceback__
    print_error = sys.excepthook
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next

    def print_once(kind: type[BaseException], *_: object) -> None:
        sys.excepthook = print_error  # Or we would keep the script's objects from being finalized.
        print_error(kind, error.with_traceback(frames), frames)

    sys.excepthook = print_once
