"""`start` and `check`: a whole cluster comes up, or nothing of it stays."""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace

from ..errors import Error, OptionError, Problem, fold
from ..options import Options
from ..plan import inherited
from ..plan.client import ClientNeeds
from ..plan.model import Findings, HostPlan
from . import here, predecessor
from . import record as records
from .certificates import make_keys
from .fleet import Fleet, each, to_the_end
from .founding import Founding
from .founding import Started as Started
from .lock import exclusive
from .record import DamagedRecord, HostRecord, Record
from .reporter import Reporter
from .request import Request
from .stop import dismiss
from .survey import Survey
from .uploads import pack_preloads, pack_uploads

_EXTENSION = 15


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
    if lease is None:
        refuse_under_srun(fleet, "start")
    survey, files = _prepare(fleet, request, reporter)
    name = survey.options.cluster
    record = None
    async with exclusive(name):
        earlier = _earlier_record(name, reporter)
        reassuring = asyncio.create_task(_reassure(survey))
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
            return await Founding(survey, record, plans).carry_out(files | keys, lease)
        except BaseException as error:
            await to_the_end(_roll_back(survey, record, error))
            raise
        finally:
            reassuring.cancel()


def refuse_under_srun(fleet: Fleet, command: str) -> None:
    if fleet.login.transport == "srun":
        what = f"a cluster under srun ends with its job step, so it cannot outlive `{command}`"
        fix = "gpulaunch run -- python script.py, or --transport asyncssh to leave the job"
        raise OptionError(Problem("Slurm", what, fix))


def report_findings(survey: Survey) -> None:
    for problem in fold(survey.findings.problems("notice")):
        survey.reporter.notice(problem)
    for problem in fold(survey.findings.problems("warning")):
        survey.reporter.warn(problem)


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


async def _reassure(survey: Survey) -> None:
    """Agents leave at the start's deadline, which knows nothing of time spent at a prompt."""
    identity, pause = (survey.options.cluster, survey.run), _EXTENSION / 5
    await asyncio.sleep(survey.options.start_timeout - pause)
    while True:
        asking = {
            label: link.ask(*identity, "hold_on", pause, seconds=_EXTENSION)
            for label, link in survey.fleet.links.items()
        }
        await asyncio.gather(each(asking), asyncio.sleep(pause))


async def _roll_back(survey: Survey, record: Record | None, error: BaseException) -> None:
    labels = list(survey.fleet.links)
    survey.reporter.progress("Rolling back", 0, len(labels))
    is_interrupt = not isinstance(error, Exception)
    reason = "the start was interrupted" if is_interrupt else "the start failed"
    clean = await dismiss(survey.fleet.links, survey.options.cluster, survey.run, labels, reason)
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
