"""Which addresses to try, and what the attempts mean."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..node.schema import Address
from ..options import Options
from .devices import describe
from .model import Findings, Site

LOOPBACK = Address(interface="lo", ip="127.0.0.1")
SCHEDULER_PORT, DASHBOARD_PORT, AGENT_PORT = 8786, 8787, 8788


@dataclass(frozen=True)
class Port:
    """One of the master's. A default that is taken gives way; a stated one is an error."""

    flag: str
    number: int
    is_stated: bool


def master_ports(options: Options) -> tuple[Port, Port, Port]:
    """The scheduler's, the agent's and the dashboard's."""

    def port(flag: str, stated: int | None, default: int, *others: int | None) -> Port:
        if stated is None:
            return Port(flag, 0 if default in others else default, False)
        return Port(flag, stated, bool(stated))

    web = options.dashboard_address[1] if options.dashboard_address else None
    stated = options.scheduler_port, options.agent_port, web
    return (
        port("--scheduler-port", options.scheduler_port, SCHEDULER_PORT, *stated),
        port("--agent-port", options.agent_port, AGENT_PORT, *stated),
        port("--dashboard-address", web, DASHBOARD_PORT, *stated),
    )


def worker_ports(options: Options) -> list[int]:
    if not options.worker_port:
        return []
    return list(range(options.worker_port[0], options.worker_port[1] + 1))


def free_worker_ports(site: Site, options: Options) -> list[int]:
    own = {port.number for port in master_ports(options)} if site.host.master else set()
    return [p for p in worker_ports(options) if p not in own and not _is_taken(p, site, options)]


def is_held_by_predecessor(port: int, site: Site, options: Options) -> bool:
    holder = site.facts["taken_ports"].get(str(port))
    return bool(holder and holder["cluster"] == options.cluster)


def check_ports(site: Site, workers: int, options: Options, findings: Findings) -> None:
    for port in master_ports(options) if site.host.master else ():
        if _is_taken(port.number, site, options):
            what = f"port {port.number} is taken by "
            what += describe(site.facts["taken_ports"][str(port.number)])
            if port.is_stated:
                findings.error("ports", site.label, what, f"choose another with {port.flag}")
            else:
                findings.notice("ports", site.label, f"{what}; a free one is used")
    if options.worker_port and (free := len(free_worker_ports(site, options))) < workers:
        taken = [p for p in worker_ports(options) if _is_taken(p, site, options)][:3]
        holders = [
            f"; {p} is taken by {describe(site.facts['taken_ports'][str(p)])}" for p in taken
        ]
        what = f"{workers} workers need a port each, but --worker-port has {free} free"
        first = options.worker_port[0]
        fix = f"give a range, such as --worker-port {first}:{first + 2 * workers}"
        findings.error("ports", site.label, what + "".join(holders), fix)


def stated_addresses(site: Site, options: Options, findings: Findings) -> list[Address] | None:
    """The host's addresses on the interface that was asked for, if one was."""
    wanted = site.host.interface or options.interface
    if not wanted:
        return None
    network = ipaddress.ip_network(wanted, strict=False) if "/" in wanted else None
    found = [
        each
        for each in site.facts["addresses"]
        if (ipaddress.ip_address(each["ip"]) in network if network else each["interface"] == wanted)
    ]
    if not found:
        have = ", ".join(f"{each['interface']} ({each['ip']})" for each in site.facts["addresses"])
        fix = "give this host its own interface= in the hostfile, or --interface a network (CIDR)"
        findings.error("network", site.label, f"has no address on {wanted}; it has {have}", fix)
    return found


def candidates(master: Site) -> list[Address]:
    """The master's addresses, the likeliest first: where our login arrived, the default route."""
    arrival = "" if master.host.is_local else login_address(master)
    outward = [each for each in master.facts["addresses"] if not is_loopback(each["ip"])]
    return sorted(outward, key=lambda each: each["ip"] != arrival)


def login_address(site: Site) -> str:
    words = site.facts["environment"].get("SSH_CONNECTION", "").split()
    return words[2].removeprefix("::ffff:") if len(words) == 4 else ""


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def most_reachable(offered: Sequence[Address], reached: Mapping[str, set[str]]) -> Address:
    """The first of those that the most hosts reach."""
    return max(offered, key=lambda each: sum(each["ip"] in ips for ips in reached.values()))


def own_address(site: Site, ip: str) -> Address:
    known = (each for each in site.facts["addresses"] if each["ip"] == ip)
    return next(known, Address(interface="", ip=ip))


def blocked(peer: str, ip: str, port: int, error: str, flag: str) -> tuple[str, str]:
    """What it means, and what to try, when a listener that we know is there cannot be reached."""
    target = f"cannot reach {peer} at {ip} port {port}"
    if error in ("no route", "another machine answered"):
        return f"{target}: {error}", "name a network that all hosts share with --interface"
    return (
        f"{target} ({error}): a firewall between them blocks it",
        f"open that port between the hosts, or name open ones with {flag}",
    )


def _is_taken(port: int, site: Site, options: Options) -> bool:
    taken = str(port) in site.facts["taken_ports"]
    return taken and not is_held_by_predecessor(port, site, options)
