"""The server's numbers for files and directories, with a bound on descriptors and memory.

A *node* is held by an O_PATH descriptor, so it stays the same file whatever happens to its name,
and no path is ever resolved through a link. The kernel looks each name up anew in every system
call. A file's node therefore has to last only for the rest of that call, or while the file is open.
A directory may be someone's working directory, so its place is remembered for longer.

A node that has been dropped gives ESTALE, upon which the kernel looks the name up once more.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
import threading
import time
import weakref
from collections import OrderedDict

from . import fuse

MOST_PINS = 512
MOST_PLACES = 65_536
PIN_SECONDS = 2.0
"""A pin keeps a deleted file's space in use, so it does not last long."""


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Descriptor:
    """A file descriptor that is closed when the last thread has let go of it."""

    __slots__ = ("__weakref__", "fd")

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        os.close(self.fd)

    @property
    def path(self) -> bytes:
        """A path to this very file, even if it has no name any more."""
        return b"/proc/self/fd/%d" % self.fd

    def open_path(self, name: bytes) -> Descriptor:
        """What has that name in this directory. A link is not followed."""
        return Descriptor(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.fd))


class Node:
    """A file or directory, and where it was last seen."""

    __slots__ = ("__weakref__", "held", "id", "identity", "name", "parent")

    def __init__(self, number: int, held: Descriptor, found: os.stat_result) -> None:
        self.id = number
        self.identity = _identity(found)
        self.held = weakref.ref(held)
        self.parent: Node | None = None
        self.name = b""

    @property
    def kind(self) -> int:
        return self.identity[2]


class Nodes:
    """All nodes of one served directory. Its clients share them."""

    def __init__(self, directory: str) -> None:
        self._directory = os.fsencode(os.path.realpath(directory))
        self._inside = self._directory + b"/"
        self._top = Descriptor(os.open(directory, os.O_PATH | os.O_DIRECTORY))
        self._root = Node(fuse.ROOT, self._top, os.fstat(self._top.fd))
        self._lock = threading.Lock()
        self._numbers = itertools.count(fuse.ROOT + 1)
        self._by_id = weakref.WeakValueDictionary[int, Node]()
        self._by_identity = weakref.WeakValueDictionary[tuple[int, int, int], Node]()
        self._pins: OrderedDict[Node, tuple[Descriptor, float]] = OrderedDict()
        """The nodes that were used last, with the time of that."""
        self._places: OrderedDict[Node, None] = OrderedDict()
        """The nodes that outlast their pin. The kernel uses a pipe or socket without telling us."""

    def get(self, number: int) -> tuple[Node, Descriptor]:
        if number == fuse.ROOT:
            return self._root, self._current_top()
        node = self._by_id.get(number)
        if not node:
            raise error(errno.ESTALE)
        held = node.held() or self._find_again(node)
        self._pin(node, held)
        return node, held

    def directory(self, number: int) -> tuple[Node, Descriptor]:
        """As `get`, but not for one that the serving host has moved out of the served directory."""
        node, held = self.get(number)
        if node is not self._root and not os.readlink(held.path).startswith(self._inside):
            raise error(errno.ESTALE)
        return node, held

    def look_up(
        self, parent: Node, directory: Descriptor, name: bytes
    ) -> tuple[Node, os.stat_result]:
        """The node of what has that name now."""
        found = os.lstat(name, dir_fd=directory.fd)
        node = self._by_identity.get(_identity(found))
        held = node.held() if node else None
        if node and held and node.parent is parent and node.name == name:
            self._pin(node, held)
            return node, found
        return self.enter(parent, name, directory.open_path(name))

    def enter(self, parent: Node, name: bytes, held: Descriptor) -> tuple[Node, os.stat_result]:
        """The node of what was just found or made under that name."""
        found = os.fstat(held.fd)
        with self._lock:
            node = self._by_identity.get(_identity(found))
            earlier = node.held() if node else None
            # Unless it was held, a new file may have got the inode number of a deleted one.
            if not node or not (earlier or (node.parent is parent and node.name == name)):
                node = Node(next(self._numbers), held, found)
                self._by_id[node.id] = self._by_identity[node.identity] = node
            held = earlier or held
            node.held = weakref.ref(held)
            node.parent = parent
            node.name = name
        self._pin(node, held)
        return node, found

    def unpin(self, found: os.stat_result) -> None:
        """Let go of a file that is about to be deleted."""
        with self._lock:
            node = self._by_identity.get(_identity(found))
            if node:
                self._pins.pop(node, None)

    def unpin_old_files(self) -> None:
        """A directory keeps its pin, by which it is found even after another host has moved it."""
        oldest = time.monotonic() - PIN_SECONDS
        with self._lock:
            for node, (_, used) in list(self._pins.items()):
                if used < oldest and node.kind != stat.S_IFDIR:
                    del self._pins[node]

    def _current_top(self) -> Descriptor:
        """The serving host may have deleted the directory and made it anew, and so for all."""
        if _identity(os.stat(self._directory)) != self._root.identity:
            self._top = top = Descriptor(os.open(self._directory, os.O_PATH | os.O_DIRECTORY))
            self._root.held = weakref.ref(top)
            self._root.identity = _identity(os.fstat(top.fd))
        return self._top

    def _pin(self, node: Node, held: Descriptor) -> None:
        with self._lock:
            self._pins[node] = held, time.monotonic()
            self._pins.move_to_end(node)
            if len(self._pins) > MOST_PINS:
                self._pins.popitem(last=False)
            if node.kind not in (stat.S_IFREG, stat.S_IFLNK):
                self._places[node] = None
                self._places.move_to_end(node)
                if len(self._places) > MOST_PLACES:
                    self._places.popitem(last=False)

    def _find_again(self, node: Node) -> Descriptor:
        """Walk down to it from the nearest directory that is still held."""
        way: list[Node] = []
        held = None
        while not held:
            if not node.parent or node in way:  # Moves that we missed can make a circle.
                raise error(errno.ESTALE)
            way.append(node)
            node = node.parent
            held = node.held()
        for step in reversed(way):
            try:
                held = held.open_path(step.name)
            except (FileNotFoundError, NotADirectoryError):
                raise error(errno.ESTALE) from None
            if _identity(os.fstat(held.fd)) != step.identity:
                raise error(errno.ESTALE)
        with self._lock:
            held = way[0].held() or held
            way[0].held = weakref.ref(held)
        return held


def _identity(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_dev, found.st_ino, stat.S_IFMT(found.st_mode)
