"""A network file system in the standard library, and the agent's part that sets it up.

program ─ kernel ─ `client` ─ `channel` ═ TLS ═ `server` ─ `operations` ─ a real directory

The client passes the kernel's FUSE requests on as they are. Neither it nor the kernel keeps a name,
an attribute or data beyond the system call that it is for, so no answer can be stale.
"""
