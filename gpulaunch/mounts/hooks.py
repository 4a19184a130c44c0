"""The part of mounts in a start: saying how each host will see the others' directories."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpulaunch.base.text import name_some
from gpulaunch.cluster import hooks
from gpulaunch.cluster.connection.host import HostConnection
from gpulaunch.cluster.connection.pool import gather_by_host, problems_of
from gpulaunch.cluster.messages import AgentStatus
from gpulaunch.cluster.plan.model import Diagnostics, ProbedHost
from gpulaunch.cluster.state.record import Record
from gpulaunch.reporter import Reporter

from . import sharing
from .calls import EXAMINING
from .messages import HOW_TO_MOUNT, Examination, is_in_project
from .options import MountOptions

if TYPE_CHECKING:
    from gpulaunch.cluster.lifecycle.preflight import StartSpec


class Hooks(hooks.Hooks):
    async def examine(
        self,
        connections: Mapping[str, HostConnection],
        hosts: Sequence[ProbedHost],
        spec: StartSpec,
        diagnostics: Diagnostics,
    ) -> None:
        if not spec.sync.directory:
            return  # Each agent says by itself if it cannot have a shared directory.
        projects = {each.label: each.code["project"] for each in hosts if each.code}
        found = await _examine(connections, projects, diagnostics)
        master = next((each.label for each in hosts if each.host.master), None)
        if len(found) > 1:
            _report_views(master, found, spec.options.of(MountOptions), diagnostics)
        if master in found:
            _check_shared(master, found, projects, spec, diagnostics)

    def on_launched(
        self, record: Record, statuses: Mapping[str, AgentStatus], reporter: Reporter
    ) -> None:
        if record.master.label in statuses:
            sharing.remember(record, statuses[record.master.label]["parts"]["mounts"])


async def _examine(
    connections: Mapping[str, HostConnection], projects: dict[str, str], diagnostics: Diagnostics
) -> dict[str, Examination]:
    """A host's `marks` are the labels of those that have the project on the same disk."""
    gateways = {label: connections[label].client(EXAMINING) for label in projects}
    marks = {label: os.urandom(8).hex() for label in projects if len(projects) > 1}
    await gather_by_host({k: gateways[k].leave_mark(projects[k], v) for k, v in marks.items()})
    try:
        found, failures = await gather_by_host(
            {k: each.examine(projects[k], list(marks.values())) for k, each in gateways.items()}
        )
    finally:
        await gather_by_host({label: gateways[label].remove_mark() for label in marks})
    for problem in problems_of(failures):
        diagnostics.add("directories", "error", problem)
    for label, each in found.items():
        seen = [other for other, mark in marks.items() if mark in each["marks"]]
        each["marks"] = [other for other in seen if projects[other] == projects[label]]
    return found


def _report_views(
    master: str | None,
    found: dict[str, Examination],
    options: MountOptions,
    diagnostics: Diagnostics,
) -> None:
    for label, each in found.items():
        if found.keys() <= {label, *each["marks"]}:
            diagnostics.ok("directories", label, "sees the others' on a shared disk")
        elif not each["obstacle"]:
            diagnostics.ok("directories", label, "sees the others' through a mount")
        elif options.separate_directories or label == master:  # Its jobs' directories are there.
            diagnostics.ok("directories", label, "has directories of its own")
        else:
            what = (
                f"shares no disk with the others and cannot mount ({each['obstacle']}), so a job "
                "of ranks that spans it is refused, and tasks there cannot write"
            )
            fix = f"{HOW_TO_MOUNT}; or go on without, with --separate-directories"
            diagnostics.warn("directories", label, what, fix)


def _check_shared(
    master: str,
    found: dict[str, Examination],
    projects: dict[str, str],
    spec: StartSpec,
    diagnostics: Diagnostics,
) -> None:
    """Refuse a master that lacks the project's shared directories, and say which begin empty."""
    assert spec.sync.directory
    own = found[master]["shared_names"]
    holders = {label: each["shared_names"] for label, each in found.items()}
    way_out = "`gpulaunch clean --results` deletes it"
    last = sharing.recall(spec.sync.directory)
    if last and projects.get(last.host) != last.project:
        holders[f"{last.host}:{last.project}"] = last.names
        way_out = f"if it is gone for good, delete {sharing.memory_path(spec.sync.directory)}"
    for holder, names in holders.items():
        missing = [name for name in names if name not in own]
        if missing:
            what = f"lacks the project's shared {name_some(missing)}, which is on {holder}"
            fix = f"start with that master and --workdir again; {way_out}"
            diagnostics.error("directories", master, what, fix)
            return
    for name in filter(is_in_project, spec.options.of(MountOptions).shared):
        path = os.path.join(spec.sync.directory, name)
        if os.path.lexists(path) and not os.path.isdir(path):
            diagnostics.error("directories", master, f"--shared {name} is a file here", "")
        elif name not in own and os.path.isdir(path) and os.listdir(path):
            what = f"the shared {name} begins empty; `gpulaunch put {name}` adds this machine's"
            diagnostics.notice("directories", None, what)
