"""Plans, checks and statuses as tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from ..errors import Problem, fold, fold_names
from ..plan.model import TOPICS, Findings
from .terminal import console, render
from .text import harmless

DASH = "–"
STATE_STYLES = {
    "running": "green",
    "up": "green",
    "starting": "cyan",
    "stopping": "cyan",
    "restarting": "bold yellow",
    "degraded": "bold yellow",
    "unknown": "bold yellow",
    "unreachable": "bold red",
    "failed": "bold red",
    "down": "bold red",
    "stopped": "dim",
}
_MARKS = {
    "ok": ("ok", "green"),
    "notice": ("note", "cyan"),
    "warning": ("warning", "bold yellow"),
    "error": ("error", "bold red"),
}


def state_text(state: str) -> Text:
    return Text(state, STATE_STYLES.get(state, ""))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A missing value is a dash, and a column that has none is left out."""
    rows = list(rows)
    shown = [i for i in range(len(headings)) if any(row[i] is not None for row in rows)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in shown:
        table.add_column(headings[column], overflow="fold")
    for row in rows:
        table.add_row(*(_cell(row[column]) for column in shown))
    screen = console()
    with screen.capture() as capture:
        screen.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_findings(findings: Findings, hosts: Sequence[str], answered: Sequence[str]) -> None:
    """One row for each distinct result, with the hosts that share it."""
    rows = []
    for topic in TOPICS:
        about = [each for each in findings if each.topic == topic]
        troubled = {each.problem.where for each in about if each.severity == "error"}
        told = troubled | {each.problem.where for each in about if each.severity == "ok"}
        checked = hosts if topic == "login" else () if topic == "network" else answered
        if fine := [label for label in checked if label not in told]:
            rows.append((topic, fold_names(fine), Text(*_MARKS["ok"])))
        for severity, (word, style) in _MARKS.items():
            problems = [each.problem for each in about if each.severity == severity]
            for problem in fold(p for p in problems if severity != "ok" or p.where not in troubled):
                text = render(Problem("", problem.what, problem.fix, problem.evidence), word, style)
                rows.append((topic, problem.where or "all", text))
    print_table(("Check", "Hosts", "Result"), rows)


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text(DASH, "dim") if value is None else Text(harmless(str(value)))
