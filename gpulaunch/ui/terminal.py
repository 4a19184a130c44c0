"""Progress, notices, errors and questions, all on standard error."""

from __future__ import annotations

import getpass
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Self

from ..control.reporter import Reporter
from ..errors import Error, Problem, fold
from .text import harmless

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, TaskID
    from rich.text import Text

_MOST_PROBLEMS = 30


def console(stderr: bool = False) -> Console:
    """Prints text as it is: no markup, and no wrapping where no terminal sets a width."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 10_000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def render(problem: Problem, label: str = "", style: str = "") -> Text:
    from rich.text import Text

    text = Text.assemble((f"{label}: " if label else "", style))
    text.append(harmless(problem.where) + ": " if problem.where else "", "bold")
    text.append(harmless(problem.what))
    for line in problem.evidence:
        text.append(f"\n  | {harmless(line[:500])}", "dim")
    if problem.fix:
        text.append("\n  Try: ", "cyan").append(harmless(problem.fix))
    return text


class Terminal(Reporter):
    """Also serves where there is no terminal: then phases are plain lines and nobody is asked."""

    def __init__(self) -> None:
        self.is_interactive = os.isatty(0) and os.isatty(2)
        self.prompter = self if self.is_interactive else None
        self._display: Progress | None = None
        self._phases: dict[str, TaskID] = {}
        self._finished: set[str] = set()
        self._asking = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end_progress()

    def progress(self, phase: str, done: int, total: int) -> None:
        if os.isatty(2):
            self._draw(phase, done, total)
        elif done >= total and phase not in self._finished:
            self._finished.add(phase)
            self.say(f"{phase}: {'done' if total <= 1 else f'{done}/{total}'}")

    def end_progress(self) -> None:
        if self._display:
            self._display.live.transient = False
            with suppress(OSError):
                self._display.stop()
            self._display, self._phases = None, {}

    def say(self, text: str) -> None:
        self._print(Problem("", text))

    def note(self, text: str) -> None:
        self.notice(Problem("", text))

    def notice(self, problem: Problem) -> None:
        self._print(problem, "Note", "cyan")

    def warn(self, problem: Problem) -> None:
        self._print(problem, "Warning", "bold yellow")

    def error(self, error: Error) -> None:
        problems = fold(error.problems)
        for problem in problems[:_MOST_PROBLEMS]:
            self._print(problem, "Error", "bold red")
        if len(problems) > _MOST_PROBLEMS:
            self.say(f"... and {len(problems) - _MOST_PROBLEMS} more")

    def confirm(self, question: str) -> bool:
        return self.ask(f"{question} [y/N] ", echo=True).strip().lower() in ("y", "yes")

    def ask(self, question: str, *, echo: bool = False) -> str:
        question = harmless(question).rstrip() + " "
        with self._screen_to_ourselves():
            if not echo:
                return getpass.getpass(question)
            print(question, end="", file=sys.stderr, flush=True)
            # Not input(): a thread left waiting in it would hang the interpreter's exit.
            return os.fsdecode(os.read(0, 4096)).rstrip("\n")

    @cached_property
    def _console(self) -> Console:
        return console(stderr=True)

    def _print(self, problem: Problem, label: str = "", style: str = "") -> None:
        with suppress(OSError):  # A terminal that has hung up must not stop a rollback.
            if os.isatty(2):
                self._console.print(render(problem, label, style), soft_wrap=True)
            else:
                print(f"{label}: " * bool(label) + harmless(str(problem)), file=sys.stderr)

    def _draw(self, phase: str, done: int, total: int) -> None:
        from rich import progress as bars

        if not self._display:
            self._display = bars.Progress(
                bars.SpinnerColumn(finished_text="[green]✓"),
                bars.TextColumn("{task.description:<26}"),
                bars.BarColumn(24),
                bars.MofNCompleteColumn(),
                console=self._console,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        with suppress(OSError):
            if phase not in self._phases:
                self._phases[phase] = self._display.add_task(phase)
            self._display.update(self._phases[phase], completed=done, total=total)
            if not self._asking.is_set():
                self._display.start()

    @contextmanager
    def _screen_to_ourselves(self) -> Iterator[None]:
        self._asking.set()
        if self._display:
            self._display.stop()
        try:
            yield
        finally:
            self._asking.clear()
