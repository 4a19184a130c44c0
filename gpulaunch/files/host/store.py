"""A directory of objects. Each is verified before it gets its name, and is never changed."""

from __future__ import annotations

import io
import json
import os
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from ...base.debug import ignoring
from ...base.locks import IN_USE, lock
from ...base.rpc import RemoteError
from ...cluster.host.rundir import sync_to_disk
from .batches import Batch, Outgoing, Piece, pack, unpack
from .disk import is_within
from .manifest import Entry, Hasher, ManifestRoot, decode_part, digest_of

_PARTIAL = ".partial"
_CHUNK = 2**20
_DURABLE = ".durable"
"""It holds the time before which all objects have been synced."""
_CLOCK_TOLERANCE = 10**8
_SYNCS_AT_ONCE = 32


class ChangedObjectError(RemoteError):
    """What has arrived does not have the digest that it was announced with."""

    def __init__(self, digest: str, name: str = "a file") -> None:
        super().__init__(f"{name} changed while it was being sent", "again, once it is at rest")
        self.digest = digest


class ObjectStore:
    """Several processes and hosts may fill it at once."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def create(self) -> None:
        """Raises RemoteError unless it is this account's own, and then makes it private."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        if self.directory.is_symlink() or self.directory.stat().st_uid != os.getuid():
            what = f"{self.directory} is somebody else's, so nothing is sent there"
            raise RemoteError(what, "have it removed, or choose another --workdir")
        self.directory.chmod(0o700)

    def path(self, digest: str) -> str:
        return f"{self.directory}/{digest}"

    def root(self, manifest: str) -> ManifestRoot:
        root: ManifestRoot = json.loads(Path(self.path(manifest)).read_bytes())
        return root

    def entries(self, manifest: str) -> Iterator[Entry]:
        for part, _ in self.root(manifest)["parts"]:
            yield from decode_part(Path(self.path(part)).read_bytes())

    def objects_of(self, manifests: Iterable[str], below: str = "") -> set[str]:
        """Those of the manifests that are here, with the files at or below one of their paths."""
        found: set[str] = set()
        for manifest in manifests:
            with ignoring(FileNotFoundError):
                parts = {part for part, _ in self.root(manifest)["parts"]} - found
                found |= {manifest, *parts}
                for part in parts:
                    entries = decode_part(Path(self.path(part)).read_bytes())
                    found.update(each.content for each in entries if is_within(each.path, below))
        return found

    def read(self, digests: Iterable[str]) -> AsyncGenerator[Batch, None]:
        return pack(Outgoing(each, self.path(each)) for each in digests)

    def make_durable(self) -> None:
        """Have all objects outlast a power cut. `os.sync` would also wait for others' files."""
        stamp = self.directory / _DURABLE
        last = int(stamp.read_text() or 0) if stamp.exists() else 0
        begun = time.time_ns() - _CLOCK_TOLERANCE
        if self.directory.stat().st_mtime_ns < last:
            return
        with os.scandir(self.directory) as objects:
            fresh = [each.path for each in objects if _changed_at(each) >= last]
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            list(threads.map(_sync, [*fresh, str(self.directory)]))
        stamp.write_text(str(begun))

    def size_without(self, digests: set[str]) -> int:
        """The bytes of all other objects."""
        size = 0
        for path in self.directory.glob("*"):
            with ignoring(OSError):
                size += 0 if path.name in digests or path.name == _DURABLE else path.stat().st_size
        return size

    def has(self, digest: str, size: int) -> bool:
        """After a power cut, a file may be shorter than it was."""
        try:
            return os.stat(self.path(digest)).st_size == size
        except FileNotFoundError:
            return False

    def missing(
        self, manifest: str, choose: Callable[[Iterable[Entry]], Iterable[Entry]] = iter
    ) -> dict[str, int]:
        """The sizes of the objects that it needs next: the root, then parts, then chosen files."""
        try:
            parts = self.root(manifest)["parts"]
        except (FileNotFoundError, ValueError):
            return {manifest: 0}
        missing = {digest: size for digest, size in parts if not self.has(digest, size)}
        if missing:
            return missing
        files = (entry for entry in choose(self.entries(manifest)) if entry.size)
        return {each.content: each.size for each in files if not self.has(each.content, each.size)}

    def resume_offsets(self) -> dict[str, int]:
        """How much has arrived of the objects whose transfer was interrupted."""
        offsets = {}
        for path in self.directory.glob(f"*{_PARTIAL}"):
            with ignoring(OSError), lock(path, 0) as file:
                offsets[path.stem] = file.seek(0, os.SEEK_END)
        return offsets

    def require_room(self, size: int, fix: str) -> None:
        disk = os.statvfs(self.directory)
        free = disk.f_bavail * disk.f_frsize
        if free < size:
            what = f"{self.directory.parent} has {free / 2**20:,.0f} MiB free"
            raise RemoteError(f"{what}, but {-(-size // 2**20):,} MiB are needed", fix)

    def keep_only(self, digests: set[str]) -> None:
        """Only for the holder of its lock."""
        for name in set(os.listdir(self.directory)) - digests - {IN_USE, _DURABLE}:
            os.unlink(self.path(name))


def _sync(path: str) -> None:
    with ignoring(FileNotFoundError):
        sync_to_disk(Path(path))


def _changed_at(entry: os.DirEntry[str]) -> int:
    with ignoring(FileNotFoundError):
        return entry.stat().st_ctime_ns
    return 0


class ObjectWriter:
    """Takes batches, and stores the wanted objects among them."""

    def __init__(self, store: ObjectStore, wanted: Mapping[str, int]) -> None:
        self._store = store
        self._wanted = wanted
        self._draft = store.path(f"draft.{os.urandom(4).hex()}")
        self._file: BinaryIO | None = None
        self._hasher = Hasher(0)

    def write(self, batch: bytes) -> None:
        for piece in unpack(batch):
            if piece.key not in self._wanted:
                continue
            if piece.is_last and not piece.offset:
                self._write_whole(piece)
            else:
                self._write(piece)

    def close(self) -> None:
        """Half an object stays, for the next transfer to go on with."""
        if self._file:
            with ignoring(OSError):
                self._file.close()
        self._file = None

    def _write_whole(self, piece: Piece) -> None:
        """Most objects are small, and have no use for a file that can be resumed."""
        if digest_of(piece.data) != piece.key:
            raise ChangedObjectError(piece.key)
        with open(self._draft, "wb", io.DEFAULT_BUFFER_SIZE) as file:
            file.write(piece.data)
        self._give_name(self._draft, piece.key, len(piece.data))

    def _give_name(self, draft: str, digest: str, size: int) -> None:
        if self._store.has(digest, size):
            os.unlink(draft)  # To replace it would fail another start's link to it.
        else:
            os.rename(draft, self._store.path(digest))

    def _write(self, piece: Piece) -> None:
        file = self._file = self._file or self._begin(piece)
        if not file:
            return
        self._hasher.update(piece.data)
        file.write(piece.data)
        if not piece.is_last:
            return
        self._file = None
        with file:
            file.flush()
            if self._hasher.finish() != piece.key:
                os.unlink(file.name)
                raise ChangedObjectError(piece.key)
            self._give_name(file.name, piece.key, file.tell())

    def _begin(self, piece: Piece) -> BinaryIO | None:
        """None if what comes before the piece is not here to go on with.

        Another transfer has taken that, or the piece resumes the copy of another host in the
        chain. If the object is still missing after this round, the next one asks for it.
        """
        path = self._store.path(piece.key)
        self._hasher = Hasher(self._wanted[piece.key])
        try:
            file = lock(Path(path + _PARTIAL), 0)
        except BlockingIOError:  # Another start is receiving the same object.
            if piece.offset:
                return None
            file = lock(Path(f"{path}.{os.urandom(4).hex()}"), 0)
        if file.tell() < piece.offset:
            file.close()
            return None
        if file.tell():
            file.truncate(piece.offset)
            file.seek(0)
            while chunk := file.read(_CHUNK):
                self._hasher.update(chunk)
        return file
