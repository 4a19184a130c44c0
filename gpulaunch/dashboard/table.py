"""A table of hosts, workers or jobs, with a cursor that stays on its row as others move."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import BindingType
from textual.message import Message

from gpulaunch.base.text import escape_control_chars
from gpulaunch.terminal.fullscreen import TextWidget
from gpulaunch.terminal.spans import Column, Span, Spans, joined

from .columns import cells, gap_for
from .keys import bind
from .rows import Row, RowSeverity

_MARGIN = 3
_STYLES = {RowSeverity.NONE: "", RowSeverity.WARNING: "yellow", RowSeverity.ERROR: "red"}
_MARKS = {RowSeverity.NONE: " ", RowSeverity.WARNING: "!", RowSeverity.ERROR: "✗"}


class _TableLine(NamedTuple):
    row: int
    is_note: bool


class RowTable(TextWidget, can_focus=True):
    """Rows in columns. Only the active table shows its cursor, and the log follows that one."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("up,k", "move(-1)"),
        bind("down,j", "move(1)"),
        bind("pageup", "page(-1)"),
        bind("pagedown", "page(1)"),
        bind("home,g", "jump(0)"),
        bind("end,G", "jump(-1)"),
    ]

    class Selected(Message):
        """The cursor is on another row, or has come to this table."""

    def __init__(
        self, rows: Sequence[Row], columns_for: Callable[[Sequence[Row], int], list[Column[Row]]]
    ) -> None:
        super().__init__()
        self.rows = rows
        self.columns_for = columns_for
        self.is_active = True
        self._lines: list[_TableLine] = []
        self._cursor = self._top = 0
        self.show(rows)

    @property
    def selected(self) -> Row:
        return self.rows[self._cursor]

    def show(self, rows: Sequence[Row]) -> None:
        key = self.selected.key if self.rows else None
        self.rows = rows
        self._cursor = next((i for i, row in enumerate(rows) if row.key == key), 0)
        self._lines = []
        for index, row in enumerate(rows):
            self._lines.append(_TableLine(index, False))
            if row.notes:
                self._lines.append(_TableLine(index, True))
        self.styles.height = len(self._lines) + 1
        self.redraw()

    def draw(self, width: int, height: int) -> list[Spans]:
        columns = self.columns_for(self.rows, width - _MARGIN)
        gap = " " * gap_for(width - _MARGIN), ""
        is_cut = len(self._lines) > height - 1
        room = max(1, height - 1 - is_cut)
        self._keep_cursor_in_view(room)
        titles = (column.heading("dim") for column in columns)
        drawn = [[("  ", ""), *joined(titles, gap)]]
        visible = self._lines[self._top : self._top + room]
        for index, is_note in visible:
            row = self.rows[index]
            if is_note:
                drawn.append(
                    [("    └ " + escape_control_chars("; ".join(row.notes)), _STYLES[row.severity])]
                )
            else:
                drawn.append(self._draw_row(row, columns, gap))
        if is_cut:
            drawn.append(self._draw_rest(visible[0].row, visible[-1].row))
        return drawn

    def action_move(self, rows: int) -> None:
        self.action_jump(max(0, min(self._cursor + rows, len(self.rows) - 1)))

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 2))

    def action_jump(self, index: int) -> None:
        if self.rows[index] is not self.selected:
            self._cursor = index % len(self.rows)
            self.post_message(self.Selected())
            self.redraw()

    def on_focus(self) -> None:
        self.post_message(self.Selected())

    def on_click(self, event: events.Click) -> None:
        if event.y and self._top + event.y <= len(self._lines):
            self.action_jump(self._lines[self._top + event.y - 1].row)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def _keep_cursor_in_view(self, room: int) -> None:
        first = self._lines.index(_TableLine(self._cursor, False))
        last = first + bool(self.selected.notes)
        self._top = max(0, min(max(self._top, last - room + 1), first, len(self._lines) - room))

    def _draw_row(self, row: Row, columns: Sequence[Column[Row]], gap: Span) -> Spans:
        name, *figures = cells(row, columns)
        mark = _MARKS[row.severity], f"bold {_STYLES[row.severity]}"
        if row.severity:
            name = [(text, mark[1]) for text, _ in name]
        if row is self.selected and self.is_active:
            cursor = "bold reverse" if self.has_focus else "bold underline"
            name = [(text, cursor) for text, _ in name]
        return [mark, (" ", ""), *joined([name, *figures], gap)]

    def _draw_rest(self, first: int, last: int) -> Spans:
        """A line that counts the rows out of sight, and how many of them are in trouble."""
        parts = []
        for arrow, rows in ("↑", self.rows[:first]), ("↓", self.rows[last + 1 :]):
            if rows:
                troubled = sum(bool(row.severity) for row in rows)
                alarm = [(f", {troubled:,} in trouble", "bold red")] if troubled else []
                parts.append([(f"{arrow} {len(rows):,} more", "dim"), *alarm])
        return [("  ", ""), *joined(parts, ("   ", ""))]
