"""The ports that a cluster needs, and whether they are free."""

from __future__ import annotations

from dataclasses import dataclass

from ..options import Options
from .devices import describe
from .model import Findings, Site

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


def worker_web_ports(options: Options, workers: int = 256) -> list[int]:
    first = options.worker_dashboard_address[1] if options.worker_dashboard_address else 0
    return list(range(first, first + workers)) if first else []


def free_worker_ports(site: Site, options: Options) -> list[int]:
    own = {port.number for port in master_ports(options)} if site.host.master else set()
    return [p for p in worker_ports(options) if p not in own and not is_taken(p, site, options)]


def is_held_by_predecessor(port: int, site: Site, options: Options) -> bool:
    holder = site.facts["taken_ports"].get(str(port))
    return bool(holder and holder["cluster"] == options.cluster)


def check_ports(site: Site, workers: int, options: Options, findings: Findings) -> None:
    for port in master_ports(options) if site.host.master else ():
        if is_taken(port.number, site, options):
            what = f"port {port.number} is taken by "
            what += describe(site.facts["taken_ports"][str(port.number)])
            if port.is_stated:
                findings.error("ports", site.label, what, f"choose another with {port.flag}")
            else:
                findings.notice("ports", site.label, f"{what}; a free one is used")
    for number in worker_web_ports(options, workers):
        if is_taken(number, site, options):
            what = f"port {number} is taken by {describe(site.facts['taken_ports'][str(number)])}"
            findings.error("ports", site.label, what, "choose another --worker-dashboard-address")
    if options.worker_port and (free := len(free_worker_ports(site, options))) < workers:
        taken = [p for p in worker_ports(options) if is_taken(p, site, options)][:3]
        holders = [
            f"; {p} is taken by {describe(site.facts['taken_ports'][str(p)])}" for p in taken
        ]
        what = f"its workers need a port each, {workers} in all, but --worker-port has {free} free"
        first = options.worker_port[0]
        fix = f"give a range, such as --worker-port {first}:{first + 2 * workers}"
        findings.error("ports", site.label, what + "".join(holders), fix)


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def is_taken(port: int, site: Site, options: Options) -> bool:
    """What the cluster being replaced holds counts as free."""
    taken = str(port) in site.facts["taken_ports"]
    return taken and not is_held_by_predecessor(port, site, options)
