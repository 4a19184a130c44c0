"""How keys are bound, and how they are explained."""

from __future__ import annotations

from textual.binding import Binding

HELP = {
    "↑ ↓  PgUp PgDn  Home End": "Select a row, or scroll the log",
    "Tab": "Go from the table to the log, and back",
    "← →": "Scroll long log lines sideways",
    "/": "Show only log lines that have a text",
    "Esc": "End the search; then back to all logs",
    "l": "Log level: INFO, WARNING, DEBUG",
    "p  Space": "Pause the log, or go on",
    "z": "Give the log the whole screen",
    "r": "Restart the selected workers",
    "s": "Stop the cluster",
    "q": "Leave, with the cluster running",
    "Ctrl-C": "Ask whether to leave or to stop",
}


def bind(keys: str, action: str) -> Binding:
    """With priority, a key takes effect before the next one is read. Otherwise `/sy`, typed
    quickly, would go to the table and not to the search."""
    return Binding(keys, action, priority=True)
