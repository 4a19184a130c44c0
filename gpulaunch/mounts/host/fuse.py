"""The part of the kernel's FUSE protocol that a mount uses, as <linux/fuse.h> defines it."""

from __future__ import annotations

from struct import Struct

VERSION = (7, 39)
ROOT = 1
"""The node of the mounted directory itself."""
MOST_BYTES = 2**20
"""In one read or write. This is also the kernel's default limit."""

# Requests
NOTHING = 0  # Our own. The server answers that it does not know it.
LOOKUP = 1
FORGET = 2
GETATTR = 3
SETATTR = 4
READLINK = 5
SYMLINK = 6
MKNOD = 8
MKDIR = 9
UNLINK = 10
RMDIR = 11
RENAME = 12
LINK = 13
OPEN = 14
READ = 15
WRITE = 16
STATFS = 17
RELEASE = 18
FSYNC = 20
FLUSH = 25
INIT = 26
OPENDIR = 27
READDIR = 28
RELEASEDIR = 29
FSYNCDIR = 30
GETLK = 31
SETLK = 32
SETLKW = 33
ACCESS = 34
CREATE = 35
INTERRUPT = 36
DESTROY = 38
IOCTL = 39
BATCH_FORGET = 42
FALLOCATE = 43

NOTIFY_INVAL_INODE = 2

# What INIT agrees on
ASYNC_READ = 1 << 0
POSIX_LOCKS = 1 << 1
ATOMIC_O_TRUNC = 1 << 3
BIG_WRITES = 1 << 5
FLOCK_LOCKS = 1 << 10
AUTO_INVAL_DATA = 1 << 12
PARALLEL_DIROPS = 1 << 18
HANDLE_KILLPRIV = 1 << 19
MAX_PAGES = 1 << 22
INIT_EXT = 1 << 30
DIRECT_IO_ALLOW_MMAP = 1 << 36

# Which attributes SETATTR sets
FATTR_MODE = 1 << 0
FATTR_UID = 1 << 1
FATTR_GID = 1 << 2
FATTR_SIZE = 1 << 3
FATTR_ATIME = 1 << 4
FATTR_MTIME = 1 << 5
FATTR_FH = 1 << 6
FATTR_ATIME_NOW = 1 << 7
FATTR_MTIME_NOW = 1 << 8

# Flags of single requests and replies
FOPEN_DIRECT_IO = 1
WRITE_CACHE = 1
FSYNC_FDATASYNC = 1
LK_FLOCK = 1
LAST_OFFSET = 2**63 - 1
"""The end of a lock that covers all that the file will ever hold."""

IN_HEADER = Struct("<IIQQ8xI4x")  # length, opcode, unique, node, pid
OUT_HEADER = Struct("<IiQ")  # length, negative errno, unique

INIT_IN = Struct("<IIII")  # major, minor, readahead, flags. With INIT_EXT, more flags follow.
INIT_OUT = Struct("<IIIIHHIIH2xI28x")
U32 = Struct("<I")
U64 = Struct("<Q")
ATTR = Struct("<QQQqqqIIIIIIIII4x")
ENTRY_OUT = Struct("<Q32x")  # Before ATTR: the node, and zeros for how long it may be cached.
ATTR_OUT = bytes(16)  # Before ATTR: the same zeros.
SETATTR_IN = Struct("<I4xQQ8xqq8xII4xI4xII4x")
MKNOD_IN = Struct("<I12x")  # mode
MKDIR_IN = Struct("<I4x")  # mode
CREATE_IN = Struct("<II8x")  # flags, mode
OPEN_OUT = Struct("<QI4x")  # handle, flags
IO_IN = Struct("<QQII8xI4x")  # handle, offset, size, the request's flags, the file's flags
WRITE_OUT = Struct("<I4x")  # size
FSYNC_IN = Struct("<QI4x")  # handle, flags
FLUSH_IN = Struct("<Q8xQ")  # handle, lock owner
FALLOCATE_IN = Struct("<QQQI4x")  # handle, offset, length, mode
LOCK_IN = Struct("<QQQQI4xI4x")  # handle, owner, start, end, type, flags
LOCK_OUT = Struct("<QQI4x")  # start, end, type
STATFS_OUT = Struct("<QQQQQIII28x")
DIRENT = Struct("<QQII")  # inode, the next entry's offset, the name's length, type
INVAL_INODE = Struct("<Q16x")  # node


def reply(unique: int, body: bytes = b"", error: int = 0) -> bytes:
    return OUT_HEADER.pack(OUT_HEADER.size + len(body), -error, unique) + body


def request(opcode: int, node: int = ROOT, body: bytes = b"", unique: int = 0) -> bytes:
    """A request that does not come from the kernel."""
    return IN_HEADER.pack(IN_HEADER.size + len(body), opcode, unique, node, 0) + body
