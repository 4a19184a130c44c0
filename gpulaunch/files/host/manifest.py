"""The format of a manifest: a root object that names parts, each of which lists some entries.

A change to a few files changes only their parts, so most of a manifest need not travel again.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypedDict

EntryKind = Literal["file", "link", "directory"]
_CHUNK = 2**20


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


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_of_file(path: str) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            hasher.update(chunk)
    return hasher.hexdigest()
