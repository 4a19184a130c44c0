"""Changing a running cluster: `add`, `remove` and `restart`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from ..errors import HostError, InputError, Problem, StartError, StateError, StopError
from ..hosts import Host
from ..node import rundir
from ..node.schema import Address, Stopped
from ..options import Options
from ..plan import network, roster
from ..plan.model import Controller, HostPlan, Worker
from ..plan.processes import Numbering
from . import record as records
from .fleet import Fleet, each, problems_of, to_the_end
from .launch import Launch, commit, give_up
from .lock import exclusive
from .record import HostRecord, Record, name_flag
from .reporter import Reporter
from .start import refuse_under_srun, report_findings
from .status import ask_host
from .stop import dismiss, stop_host, survivor_problems
from .survey import Survey
from .uploads import pack_uploads


async def add(
    fleet: Fleet, name: str, hosts: Sequence[Host], python: str | None, reporter: Reporter
) -> list[HostPlan]:
    """Join hosts, or bring back ones whose agent is gone. All of them come up, or none."""
    refuse_under_srun(fleet, "add")
    async with exclusive(name):
        record = records.require(name, running=True)
        answer = await fleet.ask(record, record.master, "charter")
        charter, files = answer["charter"], answer["files"]
        files |= {key: (record.directory / key).read_bytes() for key in (rundir.CA, rundir.KEY)}
        known = {each.name for each in fields(Options)}
        options = Options(**{k: v for k, v in charter["options"].items() if k in known})
        survey = Survey(
            fleet,
            await _newcomers(fleet, record, hosts),
            replace(options, python=python or options.python, min_workers=None),
            Controller(**charter["controller"]),
            reporter,
            run=record.run,
            likely_python=charter["python"],
            likely_workdir=charter["workdir"],
        )
        await survey.probe(warm_up=False)
        plans = await _plan_newcomers(survey, record, charter)
        labels = [plan.site.label for plan in plans]
        before = replace(record)
        try:
            await _join(survey, record, plans, files, charter["hub"][2])
        except BaseException:
            reason = "it could not be added"
            clean = await to_the_end(dismiss(fleet.links, name, record.run, labels, reason))
            record.turn_away(labels, clean, before)
            record.save_if_current()
            raise
        return plans


async def remove(
    fleet: Fleet, record: Record, hosts: Sequence[HostRecord], reporter: Reporter
) -> None:
    """Move the hosts' results elsewhere, then stop them. The caller holds the record's lock."""
    if record.master in hosts:
        fix = f"gpulaunch stop{name_flag(record.name)}"
        raise InputError(Problem(record.master.label, "runs the scheduler, so it must stay", fix))
    labels = {host.label for host in hosts}
    names = [worker.name for worker in record.workers if worker.host in labels]
    reporter.progress("Moving results", 0, 1)
    try:
        await fleet.ask_scheduler(record, "retire", names=names)
    except HostError as error:
        where = ", ".join(sorted(labels))
        raise StateError(*(replace(p, where=f"{where} stays") for p in error.problems)) from None
    reporter.progress("Moving results", 1, 1)

    async def stop_one(host: HostRecord) -> Stopped:
        return await stop_host(await fleet.link(host), record.name, [record.run], "it was removed")

    stopped, failures = await each({host.label: stop_one(host) for host in hosts})
    problems = problems_of(failures) + survivor_problems(stopped)
    for host in hosts:
        host.is_member = False
        host.is_clean = all(problem.where != host.label for problem in problems)
    record.save_if_current()
    if problems:
        what = "those hosts have left the cluster, but something may still run there"
        raise StopError(*problems, Problem("", what, "`gpulaunch stop` will try them again"))


async def restart(
    fleet: Fleet,
    record: Record,
    workers: Sequence[Worker],
    reporter: Reporter,
    timeout: float = 120,
) -> None:
    """Fresh workers from the standing templates, with the uploads read afresh."""
    uploads = pack_uploads(record.uploads) if record.uploads else None
    names: dict[str, list[str]] = {record.master.label: []}  # The scheduler reloads code too.
    for worker in workers:
        names.setdefault(worker.host, []).append(worker.name)
    launch = Launch(fleet.links, record.name, record.run, reporter, timeout)

    async def restart_host(host: HostRecord) -> None:
        await fleet.ask(record, host, "restart", names=names[host.label], uploads=uploads)
        await launch.wait_for_host(host.label, len(workers), only=names[host.label])

    hosts = [host for host in record.members if host.label in names]
    _, failures = await each({host.label: restart_host(host) for host in hosts})
    if failures:
        raise HostError(*problems_of(failures))


async def _newcomers(fleet: Fleet, record: Record, hosts: Sequence[Host]) -> dict[str, Host]:
    if master := next((host for host in hosts if host.master), None):
        raise InputError(Problem(master.name, "cannot become the master of a running cluster"))
    known = [host for host in record.hosts if host.log_directory]
    returning, strangers = {}, []
    for host in hosts:
        namesakes = [each for each in known if each.host.name.lower() == host.name.lower()]
        if host.port or len(namesakes) > 1:
            namesakes = [each for each in namesakes if each.host.port == host.port]
        if namesakes:  # Named bare, it comes back as it was.
            same, is_bare = namesakes[0], host == Host(host.name, port=host.port)
            returning[same.label] = same, same.host if is_bare else host
        else:
            strangers.append(host)
    answers, _ = await each(
        {label: ask_host(fleet, record, h) for label, (h, _) in returning.items()}
    )
    if running := [label for label, answer in answers.items() if answer.agent == "up"]:
        fix = "`gpulaunch restart` gives it fresh workers"
        raise StateError(*(Problem(label, "is in the cluster already", fix) for label in running))
    for label in returning:
        await fleet.drop(label)  # That login had neither the cluster's setup nor its environment.
    taken = [host.host.name for host in known]
    return {label: host for label, (_, host) in returning.items()} | roster.labelled(
        strangers, taken
    )


async def _plan_newcomers(
    survey: Survey, record: Record, charter: dict[str, Any]
) -> list[HostPlan]:
    ip, interface, hub_port = charter["hub"]
    members = {h.machine: h.label for h in record.members if h.label not in survey.hosts}
    for site in survey.sites:
        if twin := members.get(site.facts["machine"]):
            raise StateError(Problem(site.label, f"is in the cluster already, as {twin}"))
        if any(p["status"] for p in site.facts["predecessors"]):
            what = f"runs another cluster named {record.name!r}"
            raise StateError(Problem(site.label, what, f"gpulaunch stop --hosts {site.label}"))
    if network.is_loopback(ip):
        what = "the cluster listens on loopback only, so no host can join it"
        raise StateError(Problem("", what, "start it afresh with --interface, or with all hosts"))
    survey.lay_out(outlives_login=True, versions=charter["versions"])
    assert record.endpoints
    scheduler_port = int(record.endpoints["scheduler"].rpartition(":")[2])
    address = Address(interface=interface, ip=ip)
    await survey.route_to(record.master.label, address, scheduler_port, hub_port)
    report_findings(survey)
    if problems := survey.findings.problems("error"):
        raise StartError(*problems)
    return survey.plan(ip, Numbering({worker.name: worker.id for worker in record.workers}))


async def _join(
    survey: Survey, record: Record, plans: list[HostPlan], files: dict[str, bytes], hub_port: int
) -> None:
    links, identity = survey.fleet.links, (record.name, record.run)
    labels = [plan.site.label for plan in plans]
    record.admit(plans)
    record.save()

    async def warm_up(label: str) -> None:
        await stop_host(links[label], record.name, None, "the host is being added again")
        await survey.warm_up(links[label])

    _, failures = await each({label: warm_up(label) for label in labels})
    if failures:
        raise StartError(*problems_of(failures))
    launch = Launch(links, *identity, survey.reporter, survey.options.start_timeout)
    await launch.bring_up(plans, files, hub_port, give_up)
    await commit(links, *identity, labels, lease=None, tethered=False, files={})
    for host in record.hosts:
        if host.label in labels:
            host.joined = time.time()
    record.save_if_current()
