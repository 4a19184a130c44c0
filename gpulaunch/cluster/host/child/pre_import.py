"""The fork server's import of the user's modules, and when a script cannot make use of it."""

from __future__ import annotations

import ast
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pkgutil import iter_modules

from ..activation import CODE_VARIABLE

set_at_import: dict[str, str] = {}
"""The variables that the imports have changed, as they would have in the script itself."""
_read_at_import: dict[str, tuple[str, str | None]] = {}
"""For each variable, the module whose import read it, and the value that it had before."""
_started_threads: list[str] = []
"""The modules whose import left a thread running."""
_SEARCH_PATHS = ("PATH", "PYTHONPATH", CODE_VARIABLE)
"""A script's only add gpulaunch's own folders. The finder of editable installs reads the last."""


def import_all(modules: list[str]) -> None:
    """Exits with the reason if one of them cannot be used."""
    env = dict(os.environ)
    for name in modules:
        threads = threading.active_count()
        try:
            with _variables_read() as keys:
                import_module(name)
        except (Exception, SystemExit) as error:
            sys.exit(f"{name} cannot be imported by {sys.executable}: {error!r}")
        if _is_cuda_initialised():
            sys.exit(f"{name} initialises CUDA as it is imported, and CUDA does not survive a fork")
        if threading.active_count() > threads:
            _started_threads.append(name)
        for key in keys.difference(_SEARCH_PATHS):
            _read_at_import.setdefault(key, (name, env.get(key)))
    set_at_import.update(os.environ.items() - env.items())


def why_fresh(arguments: list[str], env: dict[str, str], folders: list[str]) -> str | None:
    """Why `python ARGUMENTS` would not behave in this fork as in a fresh interpreter.

    `folders` are those of the script's `sys.path` that the fork server did not have.
    """
    is_module = arguments[0] == "-m"
    if not is_module and not (arguments[0].endswith(".py") and os.path.isfile(arguments[0])):
        return f"{arguments[0]} is no Python file"
    if _started_threads:
        return f"{_started_threads[0]} starts a thread as it is imported, which a fork would lack"
    for key, (name, value) in _read_at_import.items():
        if env.get(key, value) != value:
            return f"{name} reads {key} as it is imported, and this job has its own value"
    for name in (module.name for module in iter_modules(folders)):
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and name != "__main__" and loaded != _find_module(name, folders):
            return f"its own module {name} would be hidden by one that is imported already"
    script = _find_module(arguments[1], folders) if is_module else arguments[0]
    line = script and _line_setting_a_variable(script)
    if line:
        return f"line {line} of {script} sets a variable before an import that may read it"
    return None


def _is_cuda_initialised() -> bool:
    with suppress(OSError):  # The driver is not even loaded.
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    return False


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    """The keys that the block looks up in `os.environ`. To copy all of it is no look-up."""
    read = set[str]()
    listed = set[str]()
    plain = type(os.environ)

    class RecordingEnviron(os._Environ):  # type: ignore[type-arg]
        def __iter__(self) -> Iterator[str]:
            listed.update(super().__iter__())
            return super().__iter__()

        def __getitem__(self, key: str) -> object:
            (listed.remove if key in listed else read.add)(key)
            return super().__getitem__(key)

    os.environ.__class__ = RecordingEnviron
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _find_module(name: str, folders: list[str]) -> str | None:
    """Its file, without importing anything."""
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if not spec:
            return None
        folders = list(spec.submodule_search_locations or [])
    return spec.origin if spec else None


def _line_setting_a_variable(path: str) -> int | None:
    """Where the file's top level first changes `os.environ`, if it imports a package after that."""
    try:
        with open(path, "rb") as file:
            nodes = list(_top_level(ast.parse(file.read())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None  # Running it will say so.
    line = None
    for node in nodes:
        match node:
            case (
                ast.Subscript(value=target, ctx=ast.Store())
                | ast.Attribute(value=target, attr="setdefault" | "update")
            ) if ast.unparse(target) in ("os.environ", "environ"):
                line = line or node.lineno
            case ast.Import(names=[*_, ast.alias(name=name)]) | ast.ImportFrom(module=str(name)):
                if line and name.partition(".")[0] not in sys.stdlib_module_names:
                    return line
    return None


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """All nodes outside functions, in the file's order."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
            yield from _top_level(child)
