"""What `check` reports: every diagnostic, in order, and whether `start` would go on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gpulaunch.errors import Problem, StartError

from .model import TOPICS, ClusterPlan, Diagnostic, Diagnostics
from .quorum import usable_hosts
from .usage import describe_use

_SEVERITIES = ("ok", "notice", "warning", "error")


@dataclass(frozen=True)
class CheckReport:
    would_start: bool
    workers: int
    diagnostics: list[Diagnostic]
    unanswered: list[str]
    """The hosts that gave no facts, so that most checks say nothing of them."""

    def as_json(self) -> dict[str, Any]:
        findings = [
            {"check": each.topic, "severity": each.severity, **asdict(each.problem)}
            for each in self.diagnostics
        ]
        return {"ok": self.would_start, "workers": self.workers, "findings": findings}


def check_report(plan: ClusterPlan) -> CheckReport:
    try:
        hosts = usable_hosts(plan)
        refusal = None
    except StartError as error:
        hosts = []
        refusal = error.problems
    answered = {probed.label for probed in plan.probed}
    return CheckReport(
        would_start=refusal is None,
        workers=sum(len(host.workers) for host in hosts),
        diagnostics=_completed(plan, refusal or ()),
        unanswered=[label for label in plan.machines if label not in answered],
    )


def _completed(plan: ClusterPlan, refusal: Sequence[Problem]) -> list[Diagnostic]:
    """Every check that a host went through has a diagnostic, and no `ok` is beside an error."""
    found = Diagnostics(plan.diagnostics)
    errors = plan.diagnostics.problems("error")
    found += [Diagnostic("GPUs", "error", problem) for problem in refusal if problem not in errors]
    for probed in plan.probed:
        if running := [run for run in probed.facts["existing_runs"] if run["has_agent"]]:
            use = " and ".join(describe_use(run["status"] for run in running))
            ending = f"it {use}" if use else "`start` would replace it"
            found.notice("ports", probed.label, f"a cluster of this name runs there; {ending}")

    mentioned = {(each.topic, each.problem.host) for each in found}
    answered = [probed.label for probed in plan.probed]
    for topic in ("login", "packages", "ports", "directories"):
        labels = plan.machines if topic == "login" else answered
        for label in labels:
            if (topic, label) not in mentioned:
                found.ok(topic, label, "")

    failed = {(each.topic, each.problem.host) for each in found if each.severity == "error"}
    kept = [d for d in found if d.severity != "ok" or (d.topic, d.problem.host) not in failed]
    return sorted(
        dict.fromkeys(kept), key=lambda d: (TOPICS.index(d.topic), _SEVERITIES.index(d.severity))
    )
