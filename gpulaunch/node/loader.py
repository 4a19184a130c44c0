"""Imports the package that arrived on standard input, without touching the disk."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


class MemoryImporter:
    def __init__(self, package: str, sources: dict[str, str]) -> None:
        self._package, self._sources = package, sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        top, *parts = name.split(".")
        for path in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
            if top == self._package and path in self._sources:
                is_package = path.endswith("__init__.py")
                return ModuleSpec(name, self, origin=path, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        path = module.__spec__.origin
        exec(compile(self._sources[path], f"{self._package}/{path}", "exec"), vars(module))


def load(package: str, packed: bytes) -> None:
    import json
    import zlib

    sources = json.loads(zlib.decompress(packed))
    sys.meta_path.insert(0, MemoryImporter(package, sources))
    import_module(f"{package}.gateway").main(sources)
