"""The findings as `check` reports them: complete, in order, and with a conclusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import Problem
from .model import TOPICS, Finding, Findings, Site

_SEVERITIES = ("ok", "notice", "warning", "error")


@dataclass(frozen=True)
class Verdict:
    would_start: bool
    workers: int
    findings: list[Finding]
    silent: list[str]
    """The hosts that gave no facts, so that most checks say nothing of them."""


def completed(
    found: Findings, refusal: Sequence[Problem], labels: Sequence[str], sites: Sequence[Site]
) -> list[Finding]:
    """Every check that a host went through has a finding for it, and no `ok` beside an error."""
    findings, errors = Findings(found), found.problems("error")
    findings += [Finding("GPUs", "error", problem) for problem in refusal if problem not in errors]
    for site in sites:
        if any(earlier["status"] for earlier in site.facts["predecessors"]):
            what = "a cluster of this name runs there; `start` would replace it"
            findings.notice("ports", site.label, what)

    mentioned = {(each.topic, each.problem.where) for each in findings}
    answered = [site.label for site in sites]
    for topic in ("login", "packages", "ports", "directories"):
        for label in labels if topic == "login" else answered:
            if (topic, label) not in mentioned:
                findings.ok(topic, label, "")

    failed = {(each.topic, each.problem.where) for each in findings if each.severity == "error"}
    kept = [f for f in findings if f.severity != "ok" or (f.topic, f.problem.where) not in failed]
    return sorted(
        dict.fromkeys(kept), key=lambda f: (TOPICS.index(f.topic), _SEVERITIES.index(f.severity))
    )
