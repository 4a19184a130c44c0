"""Answers one client's FUSE requests from the served directory, with the server's own rights."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable

from ...base.debug import logger
from . import fuse
from .channel import LARGE, Greeting
from .nodes import Descriptor, Node, Nodes, error
from .open_files import OpenFiles

Reply = tuple[bytes, ...]
"""A large one is in two pieces, which saves a copy."""

_PASSED_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_EXCL
"""The kernel sees to O_SYNC by itself, and each write says whether it appends."""
_NANOSECONDS = 10**9
_SMALL_FILE = 2**16


class Operations:
    """Each method that takes a node and a body answers the request of its name."""

    def __init__(self, nodes: Nodes, client: Greeting, project: str) -> None:
        self._nodes = nodes
        self._files = files = OpenFiles()
        # The server's account is the client's, whatever its numbers and its home are there.
        self._uids = (os.geteuid(), client["uid"])
        self._gids = (os.getegid(), client["gid"])
        self._projects = (os.fsencode(project), os.fsencode(client["project"]))
        self._handlers: dict[int, Callable[[int, memoryview], bytes]] = {
            fuse.LOOKUP: self._lookup,
            fuse.GETATTR: self._getattr,
            fuse.SETATTR: self._setattr,
            fuse.ACCESS: self._access,
            fuse.STATFS: self._statfs,
            fuse.READLINK: self._readlink,
            fuse.SYMLINK: self._symlink,
            fuse.MKNOD: self._mknod,
            fuse.MKDIR: self._mkdir,
            fuse.LINK: self._link,
            fuse.UNLINK: self._unlink,
            fuse.RMDIR: self._rmdir,
            fuse.RENAME: self._rename,
            fuse.CREATE: self._create,
            fuse.OPEN: self._open,
            fuse.OPENDIR: self._opendir,
            fuse.READ: files.read,
            fuse.WRITE: files.write,
            fuse.FALLOCATE: files.fallocate,
            fuse.FSYNC: files.fsync,
            fuse.FSYNCDIR: files.fsync,
            fuse.READDIR: files.readdir,
            fuse.FLUSH: files.flush,
            fuse.RELEASE: files.release,
            fuse.RELEASEDIR: files.release,
            fuse.GETLK: files.getlk,
            fuse.SETLK: files.setlk,
            fuse.SETLKW: files.setlk,
        }

    def answer(self, request: memoryview) -> Reply:
        length, opcode, unique, node, _ = fuse.IN_HEADER.unpack_from(request)
        for closed in range(length, len(request), fuse.U64.size):
            self._files.release(node, request[closed:])
        handler = self._handlers.get(opcode)
        if not handler:  # The kernel asks only once, and then does without.
            return (fuse.reply(unique, error=errno.ENOSYS),)
        try:
            body = handler(node, request[fuse.IN_HEADER.size : length])
        except OSError as failure:
            return (fuse.reply(unique, error=failure.errno or errno.EIO),)
        except Exception:  # Without an answer, the client would ask again for ever.
            logger.exception("request %d has failed", opcode)
            return (fuse.reply(unique, error=errno.EIO),)
        header = fuse.OUT_HEADER.pack(fuse.OUT_HEADER.size + len(body), 0, unique)
        return (header + body,) if len(body) < LARGE else (header, body)

    def close(self) -> None:
        """Close the client's files, which ends its locks."""
        self._handlers.clear()
        self._files.close()

    # Attributes

    def _lookup(self, parent: int, body: memoryview) -> bytes:
        return self._entry(*self._nodes.directory(parent), _name(body))

    def _getattr(self, node: int, body: memoryview) -> bytes:
        _, held = self._nodes.get(node)
        return fuse.ATTR_OUT + self._attributes(os.fstat(held.fd))

    def _setattr(self, node: int, body: memoryview) -> bytes:
        valid, handle, size, *times, mode, uid, gid = fuse.SETATTR_IN.unpack_from(body)
        _, held = self._nodes.get(node)
        if valid & (fuse.FATTR_UID | fuse.FATTR_GID):
            uid = _swap(uid, self._uids) if valid & fuse.FATTR_UID else -1
            gid = _swap(gid, self._gids) if valid & fuse.FATTR_GID else -1
            os.chown(held.path, uid, gid)
        if valid & fuse.FATTR_MODE:
            os.chmod(held.path, stat.S_IMODE(mode))
        if valid & fuse.FATTR_SIZE and valid & fuse.FATTR_FH:
            file = self._files.get(handle)
            os.ftruncate(file.fd, size)
        elif valid & fuse.FATTR_SIZE:
            os.truncate(held.path, size)
        if valid & (fuse.FATTR_ATIME | fuse.FATTR_MTIME):
            _set_times(held, valid, *times)
        return fuse.ATTR_OUT + self._attributes(os.fstat(held.fd))

    def _access(self, node: int, body: memoryview) -> bytes:
        _, held = self._nodes.get(node)
        if not os.access(held.path, fuse.U32.unpack_from(body)[0]):
            raise error(errno.EACCES)
        return b""

    def _statfs(self, node: int, body: memoryview) -> bytes:
        _, held = self._nodes.get(node)
        disk = os.fstatvfs(held.fd)
        counts = disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree
        return fuse.STATFS_OUT.pack(*counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def _readlink(self, node: int, body: memoryview) -> bytes:
        """The client's kernel follows it, so a link that leads outside stays on that host."""
        _, held = self._nodes.get(node)
        ours, theirs = self._projects
        return _translate(os.readlink(b"", dir_fd=held.fd), ours, theirs)

    # Names

    def _symlink(self, parent: int, body: memoryview) -> bytes:
        node, directory = self._nodes.directory(parent)
        name = _name(body)
        ours, theirs = self._projects
        target = _translate(bytes(body[len(name) + 1 : -1]), theirs, ours)
        os.symlink(target, name, dir_fd=directory.fd)
        return self._entry(node, directory, name)

    def _mknod(self, parent: int, body: memoryview) -> bytes:
        node, directory = self._nodes.directory(parent)
        (mode,) = fuse.MKNOD_IN.unpack_from(body)
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):  # A device would be a way out.
            raise error(errno.EPERM)
        name = _name(body[fuse.MKNOD_IN.size :])
        os.mknod(name, mode, dir_fd=directory.fd)
        return self._entry(node, directory, name)

    def _mkdir(self, parent: int, body: memoryview) -> bytes:
        node, directory = self._nodes.directory(parent)
        name = _name(body[fuse.MKDIR_IN.size :])
        os.mkdir(name, fuse.MKDIR_IN.unpack_from(body)[0], dir_fd=directory.fd)
        return self._entry(node, directory, name)

    def _link(self, parent: int, body: memoryview) -> bytes:
        node, directory = self._nodes.directory(parent)
        _, held = self._nodes.get(fuse.U64.unpack_from(body)[0])
        name = _name(body[fuse.U64.size :])
        os.link(held.path, name, dst_dir_fd=directory.fd, follow_symlinks=True)
        return self._describe(*self._nodes.enter(node, name, held))

    def _unlink(self, parent: int, body: memoryview) -> bytes:
        _, directory = self._nodes.directory(parent)
        name = _name(body)
        self._nodes.unpin(os.lstat(name, dir_fd=directory.fd))
        os.unlink(name, dir_fd=directory.fd)
        return b""

    def _rmdir(self, parent: int, body: memoryview) -> bytes:
        _, directory = self._nodes.directory(parent)
        os.rmdir(_name(body), dir_fd=directory.fd)
        return b""

    def _rename(self, parent: int, body: memoryview) -> bytes:
        _, source = self._nodes.directory(parent)
        node, target = self._nodes.directory(fuse.U64.unpack_from(body)[0])
        old = _name(body[fuse.U64.size :])
        new = _name(body[fuse.U64.size + len(old) + 1 :])
        moved = source.open_path(old)
        os.rename(old, new, src_dir_fd=source.fd, dst_dir_fd=target.fd)
        self._nodes.enter(node, new, moved)
        return b""

    # Opening

    def _create(self, parent: int, body: memoryview) -> bytes:
        node, directory = self._nodes.directory(parent)
        flags, mode = fuse.CREATE_IN.unpack_from(body)
        name = _name(body[fuse.CREATE_IN.size :])
        _refuse_shared_memory(name, flags)
        # Another host may have made anything under that name since the kernel looked.
        flags = flags & _PASSED_FLAGS | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            file = Descriptor(os.open(name, flags, mode, dir_fd=directory.fd))
        except OSError as failure:
            if failure.errno == errno.ELOOP:
                raise error(errno.ESTALE) from None
            raise
        created, found = self._nodes.enter(node, name, Descriptor(os.open(file.path, os.O_PATH)))
        if not stat.S_ISREG(found.st_mode):
            raise error(errno.ESTALE)
        opened = self._files.add(os.dup(file.fd), *self._nodes.get(created.id))
        return self._describe(created, found) + opened

    def _open(self, number: int, body: memoryview) -> bytes:
        node, held = self._nodes.get(number)
        (flags,) = fuse.U32.unpack_from(body)
        if node.kind != stat.S_IFREG:
            raise error(errno.ESTALE)
        _refuse_shared_memory(node.name, flags)
        return self._files.add(os.open(held.path, flags & _PASSED_FLAGS), node, held)

    def _opendir(self, number: int, body: memoryview) -> bytes:
        node, held = self._nodes.directory(number)
        return self._files.add(os.open(held.path, os.O_DIRECTORY), node, held)

    # Replies

    def _entry(self, parent: Node, directory: Descriptor, name: bytes) -> bytes:
        return self._describe(*self._nodes.look_up(parent, directory, name))

    def _describe(self, node: Node, found: os.stat_result) -> bytes:
        return fuse.ENTRY_OUT.pack(node.id) + self._attributes(found)

    def _attributes(self, found: os.stat_result) -> bytes:
        atime, atime_ns = divmod(found.st_atime_ns, _NANOSECONDS)
        mtime, mtime_ns = divmod(found.st_mtime_ns, _NANOSECONDS)
        ctime, ctime_ns = divmod(found.st_ctime_ns, _NANOSECONDS)
        return fuse.ATTR.pack(
            *(found.st_ino, found.st_size, found.st_blocks),
            *(atime, mtime, ctime, atime_ns, mtime_ns, ctime_ns),
            *(found.st_mode, found.st_nlink),
            _swap(found.st_uid, self._uids),
            _swap(found.st_gid, self._gids),
            0,  # No device can be opened here.
            _block_size(found.st_size),
        )


def _block_size(size: int) -> int:
    """Programs size their buffers by this, and each one costs a round trip."""
    if not size:  # It is about to be written, and only a long write keeps the link busy.
        return 8 * fuse.MOST_BYTES
    return _SMALL_FILE if size < _SMALL_FILE else fuse.MOST_BYTES  # A read pins all of its buffer.


def _name(body: memoryview) -> bytes:
    """The name with which `body` begins. It cannot lead out of its directory."""
    name = bytes(body).partition(b"\0")[0]
    if name in (b"", b".", b"..") or b"/" in name:
        raise error(errno.EINVAL)
    return name


def _swap(number: int, pair: tuple[int, int]) -> int:
    ours, theirs = pair
    if number == ours:
        return theirs
    return ours if number == theirs else number


def _translate(target: bytes, source: bytes, destination: bytes) -> bytes:
    """A link's target as the other host names it, where their homes differ."""
    if source and target.startswith(source + b"/"):
        return destination + target[len(source) :]
    return target


def _set_times(
    held: Descriptor, valid: int, atime: int, mtime: int, atime_ns: int, mtime_ns: int
) -> None:
    if valid & fuse.FATTR_ATIME_NOW and valid & fuse.FATTR_MTIME_NOW:
        os.utime(held.path)  # Unlike a stated time, this needs no ownership.
        return

    def choose(is_set: int, is_now: int, stated: int, present: int) -> int:
        if valid & is_now:
            return time.time_ns()
        return stated if valid & is_set else present

    found = os.fstat(held.fd)
    atime = atime * _NANOSECONDS + atime_ns
    mtime = mtime * _NANOSECONDS + mtime_ns
    times = (
        choose(fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, atime, found.st_atime_ns),
        choose(fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, mtime, found.st_mtime_ns),
    )
    os.utime(held.path, ns=times)


def _refuse_shared_memory(name: bytes, flags: int) -> None:
    """SQLite's WAL mode keeps its index in a mapped file, and two hosts would corrupt the data."""
    if name.endswith(b"-shm") and flags & os.O_ACCMODE == os.O_RDWR:
        raise error(errno.EOPNOTSUPP)
