"""`start` and `check`: a whole cluster comes up, or nothing of it stays."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..errors import Error, OptionError, Problem, StartError, fold
from ..node import rundir
from ..options import Options
from ..plan import inherited
from ..plan.client import ClientNeeds, shell_lines
from ..plan.model import Findings, HostPlan
from . import here, predecessor
from . import record as records
from .certificates import make_keys
from .fleet import Fleet, each, to_the_end
from .launch import Launch, commit
from .record import DamagedRecord, HostRecord, Record
from .reporter import Reporter
from .request import Request
from .stop import stop_host
from .survey import Survey
from .uploads import pack_preloads, pack_uploads


@dataclass(frozen=True)
class Started:
    record: Record
    plans: list[HostPlan]
    client_env: str
    """The path of `client.env` on the master."""


async def check(fleet: Fleet, request: Request, reporter: Reporter) -> Survey:
    """Everything that `start` checks, without starting or stopping anything."""
    survey, _ = _prepare(fleet, request, reporter)
    await _look_around(survey, warm_up=False, outlives_login=True)
    return survey


async def start(
    fleet: Fleet,
    request: Request,
    reporter: Reporter,
    *,
    replace: bool = False,
    lease: float | None = None,
) -> Started:
    """Returns once every worker is registered. With a lease, the caller must renew it."""
    if fleet.login.transport == "srun" and lease is None:
        what = "a cluster under srun ends with its job step, so it cannot outlive `start`"
        raise OptionError(Problem("--transport srun", what, "gpulaunch run -- python script.py"))
    survey, files = _prepare(fleet, request, reporter)
    name = survey.options.cluster
    record = None
    with records.exclusive(name):
        earlier = _earlier_record(name, reporter)
        try:
            await _look_around(survey, warm_up=True, outlives_login=lease is None)
            report_findings(survey)
            plans = survey.plan_cluster()
            survey.report_left_out(survey.findings.problems("error"))
            await predecessor.make_way(survey, earlier, replace)

            keys = make_keys(survey.run)
            record = _new_record(survey, plans)
            record.succeed(earlier)
            record.save(keys)
            return await _launch(survey, record, plans, files | keys, lease)
        except BaseException as error:
            await to_the_end(_roll_back(survey, record, error))
            raise


def report_findings(survey: Survey) -> None:
    for problem in fold(survey.findings.problems("notice")):
        survey.reporter.notice(problem)
    for problem in fold(survey.findings.problems("warning")):
        survey.reporter.warn(problem)


async def dismiss(survey: Survey, labels: list[str], reason: str) -> set[str]:
    """Stop this run's agents on those hosts. Returns the ones that are verifiably clean."""
    name, links = survey.options.cluster, survey.fleet.links
    stopped, _ = await each(
        {label: stop_host(links[label], name, [survey.run], reason) for label in labels}
    )
    return {label for label, outcome in stopped.items() if not outcome["survivors"]}


def _prepare(fleet: Fleet, request: Request, reporter: Reporter) -> tuple[Survey, dict[str, bytes]]:
    """All that can go wrong before a host is touched."""
    findings, controller = Findings(), here.controller()
    options = inherited.with_ucx_defaults(request.options, controller, findings)
    inherited.default_pool(controller)
    preloads, files = pack_preloads(options.preload)
    files |= pack_uploads(options.upload)
    _check_scheduler_file(options)
    options = replace(options, preload=preloads)
    return Survey(fleet, request.hosts, options, controller, reporter, findings=findings), files


async def _look_around(survey: Survey, warm_up: bool, outlives_login: bool) -> None:
    await survey.probe(warm_up)
    survey.lay_out(outlives_login)
    survey.reporter.progress("Checking the network", 0, 1)
    await survey.route()
    survey.reporter.progress("Checking the network", 1, 1)


def _earlier_record(name: str, reporter: Reporter) -> Record | None:
    try:
        return records.load(name)
    except DamagedRecord as error:
        what = "is damaged; only the hosts named now are searched for an earlier cluster"
        reporter.warn(Problem(error.problems[0].where, what))
        return None


def _new_record(survey: Survey, plans: list[HostPlan]) -> Record:
    return Record(
        name=survey.options.cluster,
        run=survey.run,
        state="starting",
        started=time.time(),
        login=survey.fleet.login,
        client=ClientNeeds.of(survey.options),
        hosts=[HostRecord.of(plan) for plan in plans],
        workers=[worker for plan in plans for worker in plan.workers],
        scheduler_file=survey.options.scheduler_file,
        uploads=survey.options.upload,
    )


async def _launch(
    survey: Survey,
    record: Record,
    plans: list[HostPlan],
    files: dict[str, bytes],
    lease: float | None,
) -> Started:
    links, identity = survey.fleet.links, (record.name, record.run)
    master = next(plan for plan in plans if plan.site.host.master)
    label = master.site.label
    # A second name of a machine has an agent too, which leaves once its link is closed.
    for unused in links.keys() - {plan.site.label for plan in plans}:
        await survey.fleet.drop(unused)

    def remaining(problems: list[Problem]) -> list[HostPlan]:
        bad = {problem.where for problem in problems}
        good = [plan for plan in plans if plan.site.label not in bad]
        survey.require_enough(good, problems)
        return good

    timeout = max(1, survey.options.start_timeout - survey.time_used)
    launch = Launch(links, *identity, survey.reporter, timeout)
    survey.reporter.progress("Starting the scheduler", 0, 1)
    hub_port = await launch.assign(master, files, None)
    problems = await launch.bring_up(plans, files, hub_port, remaining)
    if problems:
        plans = remaining(problems)
        survey.report_left_out(problems)
        bad = {problem.where for problem in problems}
        clean = await dismiss(survey, list(bad), "it was left out")
        for host in (host for host in record.hosts if host.label in bad):
            host.is_member, host.is_clean = False, host.label in clean

    status = launch.statuses[label]
    record.endpoints = endpoints = status["endpoints"]
    assert endpoints
    charter = {
        "options": asdict(survey.options),
        "controller": asdict(
            replace(
                survey.controller, dask_config=inherited.shareable(survey.controller.dask_config)
            )
        ),
        "versions": survey.layout.versions,
        "python": survey.likely_python,
        "workdir": survey.likely_workdir,
        "hub": [master.address, master.interface, hub_port],
    }
    await links[label].ask(*identity, "amend", charter=charter)
    dashboard = f"http://127.0.0.1:{endpoints['dashboard_port']}/status"
    environment = record.client.environment(
        endpoints["scheduler"], status["directory"], bool(master.visible_devices), dashboard
    )
    _write_scheduler_file(record)

    # The master comes last: until it is committed, losing us takes the whole cluster down.
    tethered = survey.fleet.login.transport == "srun"
    others = [plan.site.label for plan in plans if plan is not master]
    await commit(links, *identity, others, lease=None, tethered=tethered, files={})
    client_env = {rundir.CLIENT_ENV: shell_lines(environment).encode()}
    await commit(links, *identity, [label], lease=lease, tethered=tethered, files=client_env)
    record.state = "running"
    record.save()
    return Started(record, plans, os.path.join(status["directory"], rundir.CLIENT_ENV))


async def _roll_back(survey: Survey, record: Record | None, error: BaseException) -> None:
    labels = list(survey.fleet.links)
    survey.reporter.progress("Rolling back", 0, len(labels))
    is_interrupt = not isinstance(error, Exception)
    reason = "the start was interrupted" if is_interrupt else "the start failed"
    clean = await dismiss(survey, labels, reason)
    survey.reporter.progress("Rolling back", len(clean), len(labels))
    if record:
        record.state, record.reason = "stopped" if is_interrupt else "failed", reason
        for host in record.hosts:
            host.is_clean |= host.label in clean
        with suppress(Error):
            record.save_if_current()


def _check_scheduler_file(options: Options) -> None:
    if path := options.scheduler_file:
        if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
            fix = "name a file in a directory that exists"
            raise OptionError(Problem("--scheduler-file", f"{path} cannot be written", fix))


def _write_scheduler_file(record: Record) -> None:
    if record.scheduler_file and record.endpoints:
        content = json.dumps(record.endpoints["identity"], indent=2).encode()
        try:
            rundir.write_private(Path(record.scheduler_file), content)
        except OSError as error:
            raise StartError(Problem("--scheduler-file", str(error))) from None
