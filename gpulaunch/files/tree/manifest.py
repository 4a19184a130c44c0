"""Making a tree's manifest. Only the files that have changed since the last time are read."""

from __future__ import annotations

import asyncio
import io
import json
import marshal
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulaunch.base.debug import ignoring
from gpulaunch.cache import cache_entry, store
from gpulaunch.files.host.batches import Outgoing
from gpulaunch.files.host.manifest import (
    Entry,
    Hasher,
    ManifestRoot,
    decode_part,
    digest_of,
    encode_part,
)

from .scan import Source

_ENTRIES_PER_PART = 256
"""On average. A part ends at a path whose hash says so, so a new file moves no other part's end."""
_LARGE_FILE = 8 * 2**20
"""It gets a part of its own, so that a change to its neighbour does not have it read again."""
_SETTLING_TIME = 2 * 10**9
"""A file that was written this recently could be written again without a change to its times."""
_READERS = min(os.cpu_count() or 1, 8)
_CHUNK = 2**20
_SMALL_FILE = 2**16
_TREES_CACHED = 50
_CACHE_FORMAT = 2
_WITHOUT_REFERENCES = 2
"""The version of marshal's format in which equal values give equal bytes."""


class _Part(NamedTuple):
    """Compressed, so that memory does not grow much with the number of files."""

    digest: str
    size: int
    entries: bytes
    origins: bytes


@dataclass(frozen=True)
class Manifest:
    """A tree as hosts ask for it: by the digests of its root, its parts and its files."""

    digest: str
    files: int
    size: int
    _root: bytes
    _parts: list[_Part]

    def objects(self, offsets: Mapping[str, int]) -> Iterator[Outgoing]:
        """Those with these digests, once each, and from these offsets on."""
        wanted = dict(offsets)

        def take(digest: str, source: str | bytes) -> Iterator[Outgoing]:
            if digest in wanted:
                yield Outgoing(digest, source, wanted.pop(digest))

        yield from take(self.digest, self._root)
        for part in self._parts:
            if not wanted:
                return
            entries = zlib.decompress(part.entries)
            yield from take(part.digest, entries)
            origins = marshal.loads(zlib.decompress(part.origins))
            for entry, origin in zip(decode_part(entries), origins, strict=True):
                if entry.kind == "file":
                    yield from take(entry.content, origin)


async def make_manifest(
    sources: Iterable[Source],
    name: object,
    *,
    details: Any = None,
    prefix: str = "",
    keeps_times: bool = False,
) -> Manifest:
    """`name` tells this tree from others in the cache. Raises OSError, and what `sources` does.

    The files that may name `prefix` are searched for it.
    """
    cache = cache_entry("manifests", (_CACHE_FORMAT, name, prefix, keeps_times))
    known = dict[str, Any]()
    with ignoring(OSError, EOFError, ValueError):
        known = marshal.loads(cache.read_bytes())
    groups = _groups(sources)
    reader = _Reader(os.fsencode(prefix), keeps_times)
    settled_before = time.time_ns() - _SETTLING_TIME
    files = 0
    size = 0
    parts: dict[str, _Part | asyncio.Task[_Part]] = {}
    reading = deque[asyncio.Task[_Part]]()
    settled = set[str]()
    try:
        while group := await asyncio.to_thread(next, groups, None):
            columns = Source._make(zip(*group, strict=True))._asdict()
            files += columns["kind"].count("file")
            size += sum(columns["size"])
            key = digest_of(marshal.dumps(columns, _WITHOUT_REFERENCES))
            if max(columns["changed"]) < settled_before:
                settled.add(key)
            if key in known:
                parts[key] = _Part(*known[key])
                continue
            parts[key] = task = asyncio.create_task(asyncio.to_thread(reader.read, group))
            reading.append(task)
            if len(reading) > _READERS:
                await reading.popleft()
        done = {key: each if isinstance(each, _Part) else await each for key, each in parts.items()}
    finally:
        reader.is_abandoned.set()
        await asyncio.gather(*reading, return_exceptions=True)
    if settled != known.keys():
        store(cache, marshal.dumps({key: tuple(done[key]) for key in settled}), _TREES_CACHED)
    listed = [(part.digest, part.size) for part in done.values()]
    root = json.dumps(ManifestRoot(parts=listed, details=details)).encode()
    return Manifest(digest_of(root), files, size, root, list(done.values()))


def _groups(sources: Iterable[Source]) -> Iterator[list[Source]]:
    group: list[Source] = []
    for source in sources:
        if source.size > _LARGE_FILE:
            yield from filter(None, [group, [source]])
            group = []
            continue
        group.append(source)
        if not zlib.crc32(source.path.encode(errors="replace")) % _ENTRIES_PER_PART:
            yield group
            group = []
    if group:
        yield group


class _Reader:
    def __init__(self, prefix: bytes, keeps_times: bool) -> None:
        self.is_abandoned = threading.Event()
        self._prefix = prefix
        self._keeps_times = keeps_times
        self._small_files = threading.Lock()
        """Several threads that read small files only take the GIL from each other."""

    def read(self, group: list[Source]) -> _Part:
        with self._small_files:
            small = {each: self._entry(each) for each in group if each.size < _SMALL_FILE}
        entries = encode_part(small.get(each) or self._entry(each) for each in group)
        origins = marshal.dumps([source.origin for source in group])
        return _Part(
            digest_of(entries), len(entries), zlib.compress(entries, 1), zlib.compress(origins, 1)
        )

    def _entry(self, source: Source) -> Entry:
        origin = source.origin
        if source.kind != "file":
            return Entry(source.path, source.kind, os.fsdecode(origin), mode=source.mode)
        hasher = Hasher(source.size)
        size = 0
        names_prefix = False
        tail = b""
        with io.BytesIO(origin) if isinstance(origin, bytes) else open(origin, "rb", 0) as file:
            while chunk := file.read(min(source.size + 1, _CHUNK)):
                if self.is_abandoned.is_set():
                    raise InterruptedError
                hasher.update(chunk)
                size += len(chunk)
                if source.may_name_prefix and self._prefix and not names_prefix:
                    names_prefix = self._prefix in tail + chunk
                    tail = chunk[-len(self._prefix) :]
        modified = source.modified if self._keeps_times else 0
        return Entry(
            source.path, "file", hasher.finish(), size, source.mode, modified, names_prefix
        )
