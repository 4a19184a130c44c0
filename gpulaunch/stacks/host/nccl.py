"""A client of NCCL's RAS service, which every process of NCCL 2.24 or newer offers on a port."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import closing

from ...base.debug import ignoring
from ...base.tcp_table import sockets_at
from ...cluster.host import processes
from ..messages import NCCL_STATUS_TIMEOUT, NcclAnswer

_NCCL_GREETING_TIMEOUT = 2.0
_LARGEST_ANSWER = 2**20
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1", "::1": "::1"}


async def ask_nccl(address: str, pids: Iterable[int]) -> NcclAnswer | None:
    """None unless these processes, and no others, listen on loopback at that address's port."""
    port = address.rpartition(":")[2]
    if not port.isdecimal():
        return None
    found = await asyncio.to_thread(list, sockets_at([int(port)]))
    listeners = {each.inode: each.local[0] for each in found if each.is_listening}
    ips = [ip if ip.startswith("127.") else _LOOPBACK.get(ip) for ip in listeners.values()]
    if not (ips and ips[0]):
        return None
    ours = {target for pid in pids for target in processes.open_files(pid).values()}
    if not all(f"socket:[{inode}]" in ours for inode in listeners):
        return None
    text = ""
    with ignoring(OSError, ValueError, asyncio.TimeoutError):
        text = await asyncio.wait_for(_read_status(ips[0], int(port)), NCCL_STATUS_TIMEOUT)
    return NcclAnswer(port=int(port), text=text)


async def _read_status(ip: str, port: int) -> str:
    reader, writer = await asyncio.open_connection(ip, port)
    with closing(writer):
        # The second limits its wait for a silent rank, in seconds.
        for line, reply in (b"CLIENT PROTOCOL 2\n", b"SERVER PROTOCOL "), (b"TIMEOUT 1\n", b"OK"):
            writer.write(line)
            greeting = await asyncio.wait_for(reader.readline(), _NCCL_GREETING_TIMEOUT)
            if not greeting.startswith(reply):
                return ""
        writer.write(b"VERBOSE STATUS\n")
        text = b""
        while len(text) < _LARGEST_ANSWER and (chunk := await reader.read(2**16)):
            text += chunk
        return text.decode(errors="replace")
