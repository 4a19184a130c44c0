"""Imports this package from memory, out of a run directory's copy or from standard input.

Every login is sent this file, so it must stay small.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType

COPY = "package.bin"
"""In a run directory: all files of the package, packed."""
DIGEST = "digest"
"""Among those files: the hash of the sources."""
_PYC_HEADER = (MAGIC_NUMBER + b"\1").ljust(16, b"\0")  # Unchecked; see PEP 552.


def bytecode_path(source_path: str) -> str:
    """Where Python would look, so that the files also serve once written to disk."""
    folder, slash, name = source_path.removesuffix(".py").rpartition("/")
    return f"{folder}{slash}__pycache__/{name}.{sys.implementation.cache_tag}.pyc"


def pyc(code: CodeType | None) -> bytes:
    return _PYC_HEADER + marshal.dumps(code)


def pack(files: dict[str, bytes], compression: int) -> bytes:
    """With a checksum, even at a compression of 0."""
    return zlib.compress(marshal.dumps(files), compression)


def unpack(packed: bytes) -> dict[str, bytes]:
    return dict(marshal.loads(zlib.decompress(packed)))


class MemoryImporter:
    """Finds and loads a package's modules among files that are given by their paths."""

    def __init__(self, package: str, files: dict[str, bytes]) -> None:
        self._package = package
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        top, *parts = name.split(".")
        for path in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
            if top == self._package and path in self._files:
                is_package = path.endswith("__init__.py")
                return ModuleSpec(name, self, origin=path, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        path = module.__spec__.origin
        bytecode = self._files.get(bytecode_path(path), b"")
        if bytecode.startswith(_PYC_HEADER):
            code = marshal.loads(bytecode[len(_PYC_HEADER) :])
        else:
            code = compile(self._files[path], f"{self._package}/{path}", "exec", dont_inherit=True)
            self._files[bytecode_path(path)] = pyc(code)  # For the agent, and for later logins.
        module.__file__ = f"<memory>/{self._package}/{path}"
        exec(code, vars(module))


def find_copy(bases: tuple[str, ...], prefix: str, digest: bytes) -> dict[str, bytes] | None:
    """The files of an undamaged copy with that digest, from a run directory of this user's."""
    for base in bases:
        if not os.access(base, os.R_OK):
            continue
        for name in os.listdir(base):
            try:
                if name.startswith(prefix):
                    files = unpack(_read_private(f"{base}/{name}", COPY))
                    if files.get(DIGEST) == digest:
                        return files
            except (OSError, zlib.error):
                continue
    return None


def _read_private(directory: str, name: str) -> bytes:
    """Through the descriptor that was checked, so that nobody can swap the directory."""
    fd = os.open(directory, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        info = os.fstat(fd)
        if info.st_uid != os.getuid() or info.st_mode & 0o077:
            raise PermissionError
        with open(os.open(name, os.O_RDONLY, dir_fd=fd), "rb") as file:
            return file.read()
    finally:
        os.close(fd)


def load(package: str, files: dict[str, bytes] | None, receive: Callable[[], bytes]) -> None:
    """Run the gateway. Without `files`, ask the controller for them."""
    if files is None:
        os.write(1, b"\n@gpulaunch package\n")
        files = unpack(receive())
    sys.meta_path.insert(0, MemoryImporter(package, files))
    gc.set_threshold(50_000)  # Every command waits for these imports.
    import_module(f"{package}.cluster.host.gateway").main(files)
