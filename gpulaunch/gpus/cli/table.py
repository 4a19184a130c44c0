"""The GPUs of many hosts as lines of text that fit a width. Nothing is told by colour alone."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpulaunch.base.text import format_duration, one_line, plural
from gpulaunch.gpus.occupancy import HostGpus, NamedOccupant, OccupiedGpu
from gpulaunch.terminal.spans import (
    MISSING,
    Column,
    Span,
    Spans,
    cut,
    fit,
    joined,
    level,
    sparkline,
    width_of,
)

from . import figures

History = Mapping[tuple[str, str], Sequence[int | None]]
"""Use in percent by host and GPU index, oldest first."""

_BAR_WIDTH = 10
_LONGEST_USER = 12
_GAP: Span = ("  ", "")
_HOST_STYLE = "bold cyan"
_HEALTH_STYLES = {"ok": "green", "warning": "bold yellow", "failed": "bold red", "unknown": "dim"}
_MARKS = {"failed": "x", "warning": "!"}


class _Card(NamedTuple):
    """What the left half of a row is about. The right half is about one occupant."""

    occupied: OccupiedGpu
    history: Sequence[int | None]


class GpuTable:
    """The columns for these hosts at this width, and the lines in them.

    With `repeats_host`, every line begins with its host, which is what `grep` needs.
    """

    def __init__(
        self,
        hosts: Sequence[HostGpus],
        width: int,
        history: History | None = None,
        repeats_host: bool = False,
    ) -> None:
        gpus = [each for host in hosts for each in host.gpus]
        longest_label = max((len(host.label) for host in hosts), default=0)
        self._width = width
        self._history = history or {}
        self._repeats_host = repeats_host
        self._label_width = min(longest_label, max(8, width // 3))
        self._most_gpus = max((len(host.gpus) for host in hosts), default=0)
        self._of_card = _card_columns(gpus, width, has_history=history is not None)
        self._of_occupant = _occupant_columns(gpus, width)
        self._gap = _GAP if width >= 80 else (" ", "")

    def headings(self) -> Spans:
        titles = [column.heading("bold") for column in self._of_card]
        titles += [column.heading("bold") for column in self._of_occupant]
        return cut(self._join("HOST", [*titles, [("COMMAND", "bold")]]), self._width)

    def host_lines(
        self, host: HostGpus, shown: Sequence[OccupiedGpu], note: str = ""
    ) -> list[Spans]:
        """A heading, and a line for each of the shown GPUs, further process and problem.

        Only problems may be longer than the width, since their ends matter.
        """
        heading = [(host.label, _HOST_STYLE), _GAP, *_describe_host(host, note)]
        lines = [heading if host.problem else cut(heading, self._width)]
        if host.problem and host.problem.fix:
            lines.append(
                self._join(host.label, [[(f"  Try: {one_line(host.problem.fix)}", "dim")]])
            )
        for gpu in shown:
            lines += self._gpu_lines(host.label, gpu)
        return lines

    def height(self, host: HostGpus, shown: Sequence[OccupiedGpu]) -> int:
        """How many `host_lines` there are."""
        lines = sum(max(len(gpu.occupants), 1) + len(_notes(gpu)) for gpu in shown)
        return lines + (2 if host.problem and host.problem.fix else 1)

    def overview_headings(self) -> Spans:
        legend = f"{level(0)}{level(50)}{level(100)} in use  · free  ! warning  x failed"
        return [("HOST".ljust(self._label_width), "bold"), _GAP, (legend, "dim")]

    def overview_line(self, host: HostGpus, note: str = "") -> Spans:
        """A whole host in one line, with a mark for each GPU."""
        label = fit([(host.label, _HOST_STYLE)], self._label_width)
        if not host.gpus:
            return cut([*label, _GAP, *_describe_host(host, note)], self._width)
        marks = fit([_mark(each) for each in host.gpus], self._most_gpus)
        free = sum(each.is_free for each in host.gpus)
        count = f"{free:{len(str(self._most_gpus))}} free"
        details = [(count, "green" if free else "dim"), (note, "yellow")]
        if self._width >= 100:
            details.append((_models(host), "dim"))
        details.append((_holders([host]), ""))
        for gpu in (each.gpu for each in host.gpus if each.gpu["problems"]):
            problem = f"GPU {gpu['index']}: {one_line(gpu['problems'][0])}"
            details.append((problem, _HEALTH_STYLES[gpu["health"]]))
        parts = [label, marks, *([span] for span in details if span[0])]
        return cut(joined(parts, _GAP), self._width)

    def _gpu_lines(self, label: str, occupied: OccupiedGpu) -> Iterator[Spans]:
        card = _Card(occupied, self._history.get((label, occupied.gpu["index"]), ()))
        cells = [column.fitted(card) for column in self._of_card]
        blanks = [fit([], column.width) for column in self._of_card]
        repeated = cells if self._repeats_host else blanks
        if not occupied.occupants:
            yield cut(self._join(label, [*cells, _describe_vacancy(occupied)]), self._width)
        for number, occupant in enumerate(occupied.occupants):
            own = [column.fitted(occupant) for column in self._of_occupant]
            row = [*(repeated if number else cells), *own, describe_occupant(occupant)]
            yield cut(self._join(label, row), self._width)
        for note in _notes(occupied):
            yield self._join(label, [repeated[0], [note]])

    def _join(self, label: str, cells: list[Spans]) -> Spans:
        if self._repeats_host:
            cells = [[(label.ljust(self._label_width), "")], *cells]
        return joined(cells, self._gap)


class TablePrinter:
    """Prints the table once, in as many parts as the hosts' answers come in."""

    def __init__(self, screen: Console, repeats_host: bool) -> None:
        self._screen = screen
        self._repeats_host = repeats_host
        self._printed: set[str] = set()
        self._headings: Spans = []

    def print_new_hosts(self, hosts: Sequence[HostGpus]) -> None:
        new = [host for host in hosts if host.is_known and host.label not in self._printed]
        table = GpuTable(hosts, self._screen.width, repeats_host=self._repeats_host)
        lines = [line for host in new for line in table.host_lines(host, host.gpus)]
        if any(host.gpus for host in new) and table.headings() != self._headings:
            self._headings = table.headings()
            lines.insert(0, self._headings)
        self._printed.update(host.label for host in new)
        if lines:
            self._screen.print(*(Text.assemble(*line) for line in lines), sep="\n", soft_wrap=True)

    def print_summary(self, hosts: Sequence[HostGpus]) -> None:
        self._screen.print(Text.assemble(*summary(hosts)))


def summary(hosts: Sequence[HostGpus]) -> Spans:
    """The totals, as in `16 GPUs on 2 hosts: 5 free, 10 in use, 1 failed · ann 8, bob 2`."""
    gpus = [each for host in hosts for each in host.gpus]
    unread = sum(bool(host.problem) for host in hosts)
    if not gpus and unread:
        return [(f"No GPU was found; {plural(unread, 'host')} not read", "")]
    if not gpus:
        return [("No GPU was found", "")]
    health = Counter(each.gpu["health"] for each in gpus)
    counts = [
        (f"{sum(each.is_free for each in gpus):,} free", "bold green"),
        (f"{sum(bool(each.occupants) for each in gpus):,} in use", ""),
    ]
    if health["failed"]:
        counts.append((f"{health['failed']:,} failed", "bold red"))
    if health["warning"]:
        counts.append((plural(health["warning"], "warning"), "bold yellow"))
    if unread:
        counts.append((f"{plural(unread, 'host')} not read", "bold red"))
    where = plural(sum(bool(host.gpus) for host in hosts), "host")
    line = [(f"{plural(len(gpus), 'GPU')} on {where}: ", "bold")]
    line += joined(([count] for count in counts), (", ", ""))
    holders = _holders(hosts)
    return [*line, (f" · {holders}", "")] if holders else line


def describe_occupant(occupant: NamedOccupant) -> Spans:
    """What it is in gpulaunch's terms, if anything, and its command without the directories."""
    words = [posixpath.basename(word) or word for word in occupant.command[:2]]
    if occupant.command[1:] and not occupant.command[1].startswith("/"):
        words[1] = occupant.command[1]
    command = one_line(" ".join(words + occupant.command[2:]))
    claim = occupant.claim
    cluster = one_line(occupant.cluster or "")
    if occupant.found and occupant.found["kind"] == "reservation":
        return [(f"reserved by a job of {cluster or 'another cluster'}", "cyan")]
    if occupant.found and occupant.found["kind"] == "memory":
        return [("in use by processes that cannot be seen", "dim")]
    if not cluster:
        return [(command, "") if command else ("a process that cannot be seen", "dim")]
    if not claim:
        return [(f"cluster {cluster}", "cyan"), (f": {command}", "")]
    if not claim["is_reserved"]:
        return [(f"worker {one_line(claim['name'])} of {cluster}", "cyan")]
    numbers = claim["numbers"]
    rank = f" rank {numbers['rank']}" if "rank" in numbers else ""
    name = "" if one_line(claim["name"]) in command else f" ({one_line(claim['name'])})"
    return [(f"job {numbers['job']}{name}{rank} of {cluster}", "cyan"), (f": {command}", "")]


def _card_columns(
    gpus: Sequence[OccupiedGpu], width: int, has_history: bool
) -> list[Column[_Card]]:
    """Those for which there is room."""
    has_slices = any("." in each.gpu["index"] for each in gpus)
    memory_width = max([6, *(width_of(figures.memory([each.gpu])) for each in gpus)])
    chart_width = min(8 + (width - 100) // 5, 24)
    least_widths: list[tuple[int, Column[_Card]]] = [
        (0, Column("GPU", 4 if has_slices else 3, _index)),
        (100, Column("HISTORY", chart_width, lambda card: sparkline(card.history, chart_width))),
        (0, Column("USE", 4, lambda card: figures.use([card.occupied.gpu]))),
        (
            110,
            Column("", _BAR_WIDTH, lambda card: figures.memory_bar(card.occupied.gpu, _BAR_WIDTH)),
        ),
        (0, Column("MEMORY", memory_width, lambda card: figures.memory([card.occupied.gpu]))),
        (55, Column("TEMP", 4, lambda card: figures.temperature([card.occupied.gpu]))),
        (140, Column("POWER", 5, _power)),
        (70, Column("HEALTH", 7, _health, right=False)),
    ]
    if not has_history:
        del least_widths[1]
    return [column for least, column in least_widths if width >= least]


def _occupant_columns(gpus: Sequence[OccupiedGpu], width: int) -> list[Column[NamedOccupant]]:
    users = [cell_len(each.user or "") for gpu in gpus for each in gpu.occupants]
    least_widths = [
        (0, Column("USER", min(max([4, *users]), _LONGEST_USER), _user, right=False)),
        (120, Column("PID", 7, _pid)),
        (90, Column("TIME", 7, _age)),
        (120, Column("MEM", 5, _own_memory)),
    ]
    return [column for least, column in least_widths if width >= least]


def _describe_host(host: HostGpus, note: str) -> Spans:
    if host.problem:
        what = ": ".join([host.problem.what, *host.problem.evidence[-1:]])
        return [(one_line(what), "bold red")]
    if not (host.survey and host.gpus):
        return [("has no GPU" if host.survey else "waiting for an answer…", "dim")]
    free = sum(each.is_free for each in host.gpus)
    details = _models(host)
    cuda = host.survey["driver"].get("cuda_version")
    if cuda:
        details += f" · CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    line = [(f"{free} of {len(host.gpus)} free", "green" if free else ""), (f" · {details}", "dim")]
    return [(note, "yellow"), _GAP, *line] if note else line


def _models(host: HostGpus) -> str:
    """The kinds of GPU. A MIG slice is named after its card, which need not be said twice."""
    names = (one_line(each.gpu["name"] or "").removeprefix("NVIDIA ") for each in host.gpus)
    parts = (part for name in names for part in re.split(r" (?=MIG )", name) if part)
    return ", ".join(dict.fromkeys(parts)) or "GPU"


def _holders(hosts: Sequence[HostGpus]) -> str:
    """The users, each with the number of GPUs that it is on, the largest first."""
    users = Counter(
        user
        for host in hosts
        for gpu in host.gpus
        for user in sorted({each.user for each in gpu.occupants if each.user})
    )
    return ", ".join(f"{one_line(user)} {count}" for user, count in users.most_common())


def _mark(occupied: OccupiedGpu) -> Span:
    health = occupied.gpu["health"]
    if health in _MARKS:
        return _MARKS[health], _HEALTH_STYLES[health]
    if occupied.is_free:
        return "·", "green"
    return level(occupied.gpu["utilization"] or 0), "blue"


def _describe_vacancy(occupied: OccupiedGpu) -> Spans:
    if occupied.is_free:
        return [("free", "bold green")]
    if occupied.gpu["error"] and not occupied.gpu["problems"]:
        return [(one_line(occupied.gpu["error"]), "yellow")]
    return [("idle", "dim")]


def _notes(occupied: OccupiedGpu) -> list[Span]:
    """A line for each problem and each remark."""
    gpu = occupied.gpu
    style = _HEALTH_STYLES[gpu["health"]]
    problems = [(f"{_MARKS[gpu['health']]} {one_line(each)}", style) for each in gpu["problems"]]
    return problems + [(f"· {one_line(remark)}", "dim") for remark in gpu["remarks"]]


def _index(card: _Card) -> Spans:
    return [(card.occupied.gpu["index"], "bold green" if card.occupied.is_free else "bold")]


def _power(card: _Card) -> Spans:
    watts = card.occupied.gpu["watts"]
    return [MISSING if watts is None else (f"{watts}W", "")]


def _health(card: _Card) -> Spans:
    health = card.occupied.gpu["health"]
    return [(health, _HEALTH_STYLES[health])]


def _user(occupant: NamedOccupant) -> Spans:
    return [(one_line(occupant.user), "bold") if occupant.user else MISSING]


def _pid(occupant: NamedOccupant) -> Spans:
    """Where a container hides a process of the user's own, the pid that is valid inside it."""
    pid = occupant.process["pid"] if occupant.process else None
    if occupant.claim and not (occupant.process and occupant.process["user"]):
        pid = occupant.claim["pid"]
    return [(str(pid), "dim") if pid else MISSING]


def _age(occupant: NamedOccupant) -> Spans:
    age = occupant.process["age"] if occupant.process else None
    return [MISSING if age is None else (format_duration(max(age, 0)), "dim")]


def _own_memory(occupant: NamedOccupant) -> Spans:
    memory = occupant.process["memory"] if occupant.process else None
    return [MISSING if memory is None else (figures.short_size(memory), "dim")]
