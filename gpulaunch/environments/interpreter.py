"""The files with which a Python runs on a machine that has none."""

from __future__ import annotations

import glob
import json
import os
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from gpulaunch.base.debug import ignoring
from gpulaunch.cache import cache_entry, store
from gpulaunch.errors import OptionError, Problem
from gpulaunch.files.tree.scan import Scanner, Source, generated

from .local import LocalEnvironment
from .messages import INSPECTION_TIMEOUT, OWN_CERTIFICATES

_NEVER_SENT = {"site-packages", "dist-packages", "test", "idlelib", "turtledemo", "tkinter"}
"""Of the standard library. Tk would need X11's libraries and Tcl's files."""
_UNUSED_EXTENSION = re.compile(r"_tkinter|_test|_xxtest|_ctypes_test|xx|config-")
_OF_THE_HOST = re.compile(
    r"(ld-|ld64|linux-|lib(c|m|dl|rt|util|pthread|resolv|anl|mvec|stdc\+\+|gcc_s)\.so)"
)
"""glibc must match the host's loader, and packages may need a newer C++ library than ours."""
_USUAL_TERMINAL = re.compile(r"(xterm|screen|tmux|linux|vt100|dumb)(-256color)?")
_LISTS_CACHED = 20
_BUILD_VARIABLES = re.compile(r"/_sysconfigdata[^/]*\.py$")
_MOVED_BUILD_VARIABLES = """
# Added by gpulaunch, which has moved this Python.
import sys
build_time_vars.update(
    BINDIR=sys.base_prefix + "/bin",
    LIBDIR=sys.base_prefix + "/lib/gpulaunch",
    INCLUDEDIR=sys.base_prefix + "/include",
    CONFINCLUDEDIR=sys.base_prefix + "/include",
    INCLUDEPY=sys.base_prefix + "/include/{headers}",
    CONFINCLUDEPY=sys.base_prefix + "/include/{headers}",
    TZPATH="/usr/share/zoneinfo:/usr/lib/zoneinfo:/usr/share/lib/zoneinfo:/etc/zoneinfo",
)
"""


def interpreter_sources(
    local: LocalEnvironment, top: str, left_out: Collection[str] = ()
) -> Iterator[Source]:
    """`bin/python3`, the standard library without the modules `left_out`, and shared libraries.

    Those go to `lib/gpulaunch`: see `BUNDLED_LIBRARIES`.
    """

    def is_left_out(origin: str, is_directory: bool) -> bool:
        folder, _, name = origin.rpartition("/")
        if folder not in (local.library, f"{local.library}/lib-dynload"):
            return name == "__pycache__"
        module = name.partition(".")[0]
        unused = module in _NEVER_SENT or module in left_out or _UNUSED_EXTENSION.match(name)
        return bool(unused) or name in ("__pycache__", "EXTERNALLY-MANAGED")

    scanner = Scanner(is_left_out)
    yield from scanner.scan(local.base_python, f"{top}bin/python3")
    yield from scanner.scan(local.library, top + "/".join(local.library.split("/")[-2:]))
    extensions = sorted(glob.glob(f"{glob.escape(local.library)}/lib-dynload/*.so"))
    binaries = [local.base_python, *(each for each in extensions if not is_left_out(each, False))]
    libraries = {}
    for name, origin in shared_libraries(binaries).items():
        file = os.path.basename(name)
        if not _OF_THE_HOST.match(file):
            # uv's Python asks for its library by a path, which is `$ORIGIN/../lib`.
            libraries[f"lib/{file}" if "/" in name else f"lib/gpulaunch/{file}"] = origin
    for path, origin in libraries.items():
        yield from scanner.scan(origin, top + path)


def base_sources(local: LocalEnvironment) -> Iterator[Source]:
    """The folder `base` of a venv that is sent: the interpreter, and what programs expect of it."""
    # A venv that is made from this one looks for its base under this name.
    yield Source("base/bin/python", "link", "python3")
    for source in interpreter_sources(local, "base/"):
        if source.kind == "file" and _BUILD_VARIABLES.search(source.path):
            text = os.fsdecode(Path(os.fsdecode(source.origin)).read_bytes())
            moved = _MOVED_BUILD_VARIABLES.format(headers=os.path.basename(local.headers))
            source = generated(source.path, text + moved)
        yield source
    # Triton and `torch.compile` build extensions as they run.
    parent, name = os.path.split(local.headers)
    of_debian = f"{local.multiarch}/{name}"  # Its pyconfig.h includes one from there.
    for origin, path in ((local.headers, name), (f"{parent}/{of_debian}", f"{name}/{of_debian}")):
        if os.path.isdir(origin) and "//" not in path:
            yield from Scanner().scan(origin, f"base/include/{path}")
    # Conda's ncurses cannot read a distribution's descriptions, whose folders have other names.
    for terminal in sorted(Path(local.base_prefix).glob("share/terminfo/[0-9][0-9a-f]/*")):
        if _USUAL_TERMINAL.fullmatch(terminal.name):
            path = f"base/terminfo/{terminal.parent.name}/{terminal.name}"
            yield from Scanner().scan(str(terminal), path)
    if os.path.isfile(local.certificates):
        yield from Scanner().scan(local.certificates, OWN_CERTIFICATES)


def shared_libraries(binaries: list[str]) -> dict[str, str]:
    """The path of each library that they load, by the name that they ask for. Raises OptionError.

    `ldd` takes a while, so its answer is cached.
    """
    cache = cache_entry("ldd", [(each, os.stat(each).st_ctime_ns) for each in binaries])
    with ignoring(OSError, ValueError):
        found: dict[str, str] = json.loads(cache.read_bytes())
        if all(map(os.path.exists, found.values())):
            return found
    try:
        command = ["ldd", *binaries]
        listing = subprocess.run(command, capture_output=True, timeout=INSPECTION_TIMEOUT).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        what = f"its libraries cannot be listed with ldd: {error}"
        raise OptionError(Problem(binaries[0], what, "use --requirements")) from None
    lines = re.findall(r"(?m)^\t(?:(\S+) => )?(/.*) \(0x", os.fsdecode(listing))
    found = {name or origin: origin for name, origin in sorted(lines)}
    store(cache, json.dumps(found).encode(), _LISTS_CACHED)
    return found
