"""This host's addresses and ports, and which other hosts it can really reach."""

from __future__ import annotations

import asyncio
import errno
import fcntl
import socket
import struct
from contextlib import closing, suppress

from ....base import timeouts
from ....base.debug import ignoring
from ....base.tcp_table import TcpSocket, sockets_at
from ....base.waiting import background
from ...facts import Address, ProbeAttempt, ProbeTarget, ProcessInfo
from .. import processes

# The kernel's constants, from rtnetlink(7) and netdevice(7).
_RTM_NEWADDR = 20
_RTM_GETADDR = 22
_NLM_F_DUMP_REQUEST = 0x301
_RT_SCOPE_LINK = 253
_IFA_ADDRESS = 1
_IFA_LOCAL = 2
_SIOCGIFFLAGS = 0x8913
_IFF_UP = 1


def addresses() -> list[Address]:
    """The addresses of the interfaces that are up: IPv4 first, then the default route's."""
    found = [each for each in _kernel_addresses() if _is_up(each["interface"])]
    routes = [line.split() for line in processes.read_text("/proc/net/route").splitlines()[1:]]
    default = [route[0] for route in routes if route[1] == route[7] == "00000000"]
    return sorted(found, key=lambda each: (":" in each["ip"], each["interface"] not in default))


def _kernel_addresses() -> list[Address]:
    """Every address but the link-local ones, from netlink, since a host need not have psutil."""
    found: list[Address] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.send(struct.pack("IHHII8x", 24, _RTM_GETADDR, _NLM_F_DUMP_REQUEST, 1, 0))
        data = b""
        while True:
            data = data or kernel.recv(2**16)
            size, kind = struct.unpack_from("IH", data)
            if kind != _RTM_NEWADDR:
                return found
            family, _, _, scope, index = struct.unpack_from("BBBBI", data, 16)
            attributes = {}
            rest = data[24:size]
            while rest:
                length, key = struct.unpack_from("HH", rest)
                attributes[key] = rest[4:length]
                rest = rest[(length + 3) & ~3 :]
            if scope != _RT_SCOPE_LINK and family in (socket.AF_INET, socket.AF_INET6):
                # On a point-to-point link, IFA_ADDRESS is the far end.
                ip = socket.inet_ntop(
                    family, attributes.get(_IFA_LOCAL) or attributes[_IFA_ADDRESS]
                )
                found.append(Address(interface=socket.if_indextoname(index), ip=ip))
            data = data[(size + 3) & ~3 :]


def _is_up(interface: str) -> bool:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        reply = fcntl.ioctl(sock, _SIOCGIFFLAGS, struct.pack("16s24x", interface.encode()))
    return bool(struct.unpack_from("H", reply, 16)[0] & _IFF_UP)


def taken_ports(ports: list[int]) -> dict[str, ProcessInfo]:
    """Which of these ports something listens on, and who that is."""
    return {
        str(each.local[1]): processes.describe(_holder(each), uid=each.uid)
        for each in sockets_at(ports)
        if each.is_listening
    }


def _holder(listener: TcpSocket) -> int | None:
    for pid in processes.pids():
        if processes.owner(pid) == listener.uid:
            if f"socket:[{listener.inode}]" in processes.open_files(pid).values():
                return pid
    return None


class ProbeListeners:
    """Listeners that answer with this machine's identity, for other hosts to try."""

    def __init__(self) -> None:
        self._servers: list[asyncio.Server] = []

    async def open(self, choices: list[list[int]]) -> list[int | None]:
        """Listen on the first free port of each list. None where that is not allowed."""
        return [await self._open_one(ports) for ports in choices]

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()

    async def _open_one(self, ports: list[int]) -> int | None:
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        for port in ports:
            try:
                return await self._listen(everywhere, port)
            except OSError as error:
                is_in_use = error.errno == errno.EADDRINUSE
        if not is_in_use:
            return None
        # The cluster being replaced has it at one address. Its successor may want another.
        for address in addresses():
            with ignoring(OSError):
                await self._listen(address["ip"], port)
        return port

    async def _listen(self, ip: str, port: int) -> int:
        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(processes.machine().encode())
            writer.close()

        sock = socket.create_server((ip, port), family=_family(ip), dualstack_ipv6=ip == "::")
        self._servers.append(await asyncio.start_server(answer, sock=sock, backlog=4096))
        return int(sock.getsockname()[1])


async def try_connect(targets: list[ProbeTarget], stop_early: bool) -> list[ProbeAttempt]:
    """Try all targets at once.

    If `stop_early`, addresses that swallow packets are not waited for long after one works.
    """
    tasks = [background(_try_one(**target)) for target in targets]
    pending = set(tasks)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeouts.PORT_PROBE
    while pending and (left := deadline - loop.time()) > 0:
        done, pending = await asyncio.wait(pending, timeout=left, return_when="FIRST_COMPLETED")
        if stop_early and any(task.result() is None for task in done):
            deadline = min(deadline, loop.time() + timeouts.PORT_PROBE_STRAGGLERS)
    for task in pending:
        task.cancel()
    return [
        ProbeAttempt(
            local=_source_address(target["ip"], target["port"]),
            error="no answer" if task in pending else task.result(),
        )
        for target, task in zip(targets, tasks, strict=True)
    ]


async def _try_one(ip: str, port: int, machine: str | None) -> str | None:
    """What went wrong, if anything did."""
    try:
        reader, writer = await asyncio.open_connection(ip, port)
        with closing(writer):
            is_other_machine = machine and await reader.read(200) != machine.encode()
    except ConnectionRefusedError:
        return "refused"
    except OSError:
        return "rejected" if _source_address(ip, port) else "no route"
    return "another machine answered" if is_other_machine else None


def _source_address(ip: str, port: int) -> str | None:
    """Our address on the way there. Connecting a UDP socket asks the kernel, and sends nothing."""
    with suppress(OSError), socket.socket(_family(ip), socket.SOCK_DGRAM) as sock:
        sock.connect((ip, port))
        source = str(sock.getsockname()[0])
        if source != "::1" and not source.startswith("fe80:"):  # Stop-gaps, of no use to others.
            return source
    return None


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
