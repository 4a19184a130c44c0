"""Finding, by trying them, addresses on which the hosts really reach each other.

A host lights a beacon on each port that the cluster will need, and the other hosts visit it.
What to try, and what the outcome means, is decided in `plan.routes`.
"""

from __future__ import annotations

import random
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from ..node.schema import Address
from ..options import Options
from ..plan import routes
from ..plan.model import Finding, Findings, Site
from ..plan.routes import Door, Visit
from . import here
from .fleet import each, problems_of
from .link import Link

T = TypeVar("T")

_TIMEOUT = 5
_EPHEMERAL_PORTS = range(32768, 61000)


class Router:
    """Whatever is in the way goes to the findings."""

    def __init__(self, links: Mapping[str, Link], options: Options, findings: Findings) -> None:
        self._links, self._options, self._findings = links, options, findings

    async def route(self, master: Site, others: Sequence[Site]) -> dict[str, Address]:
        """Each host's address, for a new cluster. A host without one has an error."""
        if not others:
            offered = routes.stated_addresses(master, self._options, self._findings)
            if offered is None:
                offered = [routes.lone_address(master, here.machine())]
            return {master.label: offered[0]} if offered else {}
        offered = routes.master_addresses(master, self._options, self._findings)
        doors = await self._light(master.label, routes.master_doors(master, self._options))
        addresses = await self.gather_at(master.label, offered, doors, others)
        await self._light(master.label, [])
        return addresses

    async def gather_at(
        self, master: str, offered: Sequence[Address], doors: Sequence[Door], others: Sequence[Site]
    ) -> dict[str, Address]:
        """Choose among the master's addresses, which settles the other hosts' as well."""
        stated = {
            s.label: routes.stated_addresses(s, self._options, self._findings) for s in others
        }
        if not (offered and doors):
            return {}  # The reason has been reported.
        sites = {site.label: site for site in others}
        visits = await self._visit_master(sites, offered, doors)
        chosen = routes.best_address(offered, visits.values())
        addresses = {master: chosen}
        for label, by_ip in visits.items():
            visit = by_ip[chosen["ip"]]
            if visit.shut:
                self._findings.append(
                    Finding("network", "error", routes.cannot_reach(label, master, chosen, visit))
                )
            if own := routes.own_address(sites[label], visit, stated[label]):
                addresses[label] = own
        return addresses

    async def check_workers(
        self,
        master: str,
        sites: Sequence[Site],
        addresses: Mapping[str, Address],
        counts: Mapping[str, int],
    ) -> None:
        """Workers fetch from each other, and the scheduler from all of them."""
        sample = random.choice(_EPHEMERAL_PORTS)
        wanted = {
            site.label: routes.worker_doors(site, counts[site.label], self._options, sample)
            for site in sites
            if site.label in addresses
        }
        doors = await self._each({k: self._light(k, some) for k, some in wanted.items() if some})
        rounds = routes.rounds(master, list(doors))

        def go_round(label: str) -> Awaitable[list[Visit]]:
            return self._visit(label, [(addresses[p]["ip"], doors[p]) for p in rounds[label]])

        visited = await self._each({label: go_round(label) for label in rounds})
        await self._each({label: self._light(label, []) for label in doors})
        visits = {
            (label, peer): visit
            for label, found in visited.items()
            for peer, visit in zip(rounds[label], found, strict=True)
        }
        known_bad = {problem.where for problem in self._findings.problems("error")}
        for problem in routes.worker_problems(master, addresses, visits, known_bad):
            self._findings.append(Finding("network", "error", problem))

    async def _visit_master(
        self, sites: Mapping[str, Site], offered: Sequence[Address], doors: Sequence[Door]
    ) -> dict[str, dict[str, Visit]]:
        """By host, then by the master's address."""
        ips = [address["ip"] for address in offered]

        async def visit(label: str, hasty: bool) -> dict[str, Visit]:
            # An address that the visitor has too, such as docker0's, would lead it to itself.
            own = {address["ip"] for address in sites[label].facts["addresses"]}
            foreign = [ip for ip in ips if ip not in own]
            found = await self._visit(label, [(ip, doors) for ip in foreign], hasty)
            astray = Visit(None, dict.fromkeys(doors, "another machine answered"))
            return dict.fromkeys(ips, astray) | dict(zip(foreign, found, strict=True))

        visits = await self._each({label: visit(label, hasty=True) for label in sites})
        best = routes.best_address(offered, visits.values())["ip"]
        doubtful = [
            label
            for label, by_ip in visits.items()
            if by_ip[best].shut and any(len(v.shut) < len(doors) for v in by_ip.values())
        ]
        return visits | await self._each({label: visit(label, hasty=False) for label in doubtful})

    async def _light(self, label: str, doors: Sequence[Door]) -> list[Door]:
        """Replace the host's beacons. Returns the doors with the ports that they got."""
        choices = [door.choices for door in doors]
        ports = await self._links[label].call("light_beacons", choices=choices)
        lit = []
        for door, port in zip(doors, ports, strict=True):
            if port:
                lit.append(door.lit_on(port))
            else:
                what = f"does not let you listen on port {door.port}"
                self._findings.error("ports", label, what, f"choose another with {door.flag}")
        return lit

    async def _visit(
        self, label: str, places: Sequence[tuple[str, Sequence[Door]]], hasty: bool = False
    ) -> list[Visit]:
        """A hasty visitor gives up on silent doors soon after any other has opened."""
        targets = [(ip, door.port, door.machine) for ip, doors in places for door in doors]
        link = self._links[label]
        answers = iter(await link.call("reach", targets=targets, timeout=_TIMEOUT, hasty=hasty))
        visits = []
        for _, doors in places:
            attempts = {door: next(answers) for door in doors}
            local = next((attempt["local"] for attempt in attempts.values()), None)
            visits.append(Visit(local, {d: a["error"] for d, a in attempts.items() if a["error"]}))
        return visits

    async def _each(self, work: Mapping[str, Awaitable[T]]) -> dict[str, T]:
        results, failures = await each(work)
        self._findings += [Finding("network", "error", p) for p in problems_of(failures)]
        return results
