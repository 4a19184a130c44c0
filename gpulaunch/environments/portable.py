"""gpulaunch's own Python, as an archive for the agent on a host that has no Python."""

from __future__ import annotations

import hashlib
import os
import struct
import sys
import threading
from functools import cached_property
from typing import TYPE_CHECKING

from gpulaunch.base.text import format_size
from gpulaunch.errors import HostError, host_problem

if TYPE_CHECKING:
    from gpulaunch.files.tree.scan import Source

    from .compatibility import Version

# fmt: off
_UNUSED_BY_THE_AGENT = {
    "_bz2", "_codecs_cn", "_codecs_hk", "_codecs_iso2022", "_codecs_jp", "_codecs_kr", "_codecs_tw",
    "_crypt", "_curses", "_curses_panel", "_dbm", "_decimal", "_elementtree", "_gdbm", "_lzma",
    "_pyrepl", "_sqlite3", "_uuid", "_zstd", "curses", "dbm", "distutils", "ensurepip", "lib2to3",
    "nis", "pydoc_data", "pyexpat", "readline", "sqlite3", "unittest", "venv", "xml", "xmlrpc",
}
# fmt: on


class PortablePython:
    """This Python as a `SparePython`. Each login needs its name; all else is imported late."""

    def __init__(self) -> None:
        self._one_at_a_time = threading.Lock()

    @cached_property
    def name(self) -> str:
        identity = sys.version, os.path.realpath(sys.executable), sorted(_UNUSED_BY_THE_AGENT)
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
        return "{}.{}-".format(*sys.version_info) + digest[:12]

    def pack(self, label: str, architecture: str, glibc: str, free_bytes: int) -> bytes:
        from .compatibility import why_foreign, why_glibc_is_too_old

        with self._one_at_a_time:
            why = why_foreign(architecture) or why_glibc_is_too_old(glibc, self._glibc_needs)
            if why:
                what = f"has no Python 3.10 or later, and ours cannot run there: {why}"
                fix = "install any such Python there; the packages still come from here"
                raise HostError(host_problem(label, what, fix))
            size = sum(source.size for source in self._sources)
            if size > free_bytes:
                what = f"its cache has {format_size(free_bytes)} free, but a Python alone takes"
                fix = "choose another --cache-directory"
                raise HostError(host_problem(label, f"{what} {format_size(size)}", fix))
            return self._archive

    @cached_property
    def _sources(self) -> list[Source]:
        from .interpreter import interpreter_sources
        from .local import LocalEnvironment

        local = LocalEnvironment.of(sys.executable)
        return list(interpreter_sources(local, "", _UNUSED_BY_THE_AGENT))

    @cached_property
    def _glibc_needs(self) -> list[tuple[Version, str]]:
        from .compatibility import glibc_of_binaries

        return glibc_of_binaries(self._sources)

    @cached_property
    def _archive(self) -> bytes:
        import io
        import tarfile

        with io.BytesIO() as buffer:
            with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=4) as archive:
                for source in self._sources:
                    member = tarfile.TarInfo(source.path)
                    member.mode = source.mode | 0o600
                    if source.kind == "link":
                        member.type = tarfile.SYMTYPE
                        member.linkname = os.fsdecode(source.origin)
                        archive.addfile(member)
                    elif source.kind == "file":
                        with open(source.origin, "rb") as file:
                            content = stripped(file.read())
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
            return buffer.getvalue()


def stripped(content: bytes) -> bytes:
    """A 64-bit ELF file without what is never loaded, which is 12 MB of pyenv's Python, packed."""
    if not content.startswith(b"\x7fELF\x02\x01"):
        return content
    table, entry_size, count = struct.unpack_from("<Q14xHH", content, 0x20)
    segments = (
        struct.unpack_from("<8xQ16xQ", content, table + n * entry_size) for n in range(count)
    )
    kept = bytearray(content[: max(map(sum, segments), default=len(content))])
    kept[0x28:0x30] = bytes(8)  # It now has no table of sections,
    kept[0x3C:0x40] = bytes(4)  # and no count of them.
    return bytes(kept)
