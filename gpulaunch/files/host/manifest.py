"""The format of a manifest: a root object that names parts, each of which lists some entries.

A change to a few files changes only their parts, so most of a manifest need not travel again.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypedDict

EntryKind = Literal["file", "link", "directory"]
_HUGE = 64 * 2**20
_BLOCK = 2**20
_BLOCKS_UNDER_WAY = 4
_THREADS = ThreadPoolExecutor()


class Entry(NamedTuple):
    """One file, symbolic link or directory of a tree."""

    path: str
    kind: EntryKind
    content: str = ""
    """A file's digest, or a link's target."""
    size: int = 0
    mode: int = 0
    modified: int = 0
    """In nanoseconds. 0 where a new time alone should not count as a change."""
    names_prefix: bool = False
    """Whether the file holds the path of the environment that it came from."""


class ManifestRoot(TypedDict):
    parts: list[tuple[str, int]]
    """Their digests and sizes."""
    details: Any


def encode_part(entries: Iterable[Entry]) -> bytes:
    return json.dumps(list(entries), separators=(",", ":")).encode()


def decode_part(part: bytes) -> list[Entry]:
    return [Entry(*fields) for fields in json.loads(part)]


class Hasher:
    """Gives the digest of content of that size, which comes in pieces that must not change.

    That is its SHA-256, which one core alone can compute. So for huge content it is the SHA3-256
    of its blocks' SHA-256s.
    """

    def __init__(self, size: int) -> None:
        self._is_huge = size > _HUGE
        self._whole = hashlib.sha3_256() if self._is_huge else hashlib.sha256()
        self._block: list[memoryview] = []
        self._room = _BLOCK
        self._under_way: deque[Future[bytes]] = deque()

    def update(self, piece: bytes | memoryview) -> None:
        if not self._is_huge:
            self._whole.update(piece)
            return
        rest = memoryview(piece)
        while len(rest) > self._room:
            self._block.append(rest[: self._room])
            rest = rest[self._room :]
            self._end_block(_BLOCKS_UNDER_WAY)
        self._block.append(rest)
        self._room -= len(rest)

    def finish(self) -> str:
        if self._is_huge:
            self._end_block(0)
        return self._whole.hexdigest()

    def _end_block(self, most_under_way: int) -> None:
        self._under_way.append(_THREADS.submit(_hash_block, self._block))
        self._block = []
        self._room = _BLOCK
        while len(self._under_way) > most_under_way:
            self._whole.update(self._under_way.popleft().result())


def _hash_block(pieces: list[memoryview]) -> bytes:
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()


def digest_of(content: bytes | memoryview) -> str:
    hasher = Hasher(len(content))
    hasher.update(content)
    return hasher.finish()


def digest_of_file(path: str) -> str:
    return _hash_file(path, Hasher(os.path.getsize(path)))


def has_digest(path: str, digest: str) -> bool:
    """Also if that is a huge file's plain SHA-256, as in the lists of earlier releases."""
    if digest_of_file(path) == digest:
        return True
    return os.path.getsize(path) > _HUGE and _hash_file(path, Hasher(0)) == digest


def _hash_file(path: str, hasher: Hasher) -> str:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_BLOCK):
            hasher.update(chunk)
    return hasher.finish()
