"""Formatting for people: escaped control characters, plurals and durations."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

_COLOURS = re.compile(r"\x1b\[[0-9;]{0,32}[mK]|\r$")
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_chars(text: str) -> str:
    """Make text safe to show: drop colours, and escape other controls and invalid bytes."""
    if text.isprintable():
        return text
    return _CONTROLS.sub(_escape, _COLOURS.sub("", text))


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def one_line(text: str) -> str:
    """A user's text, such as a name, with no control character and no line break."""
    return " ".join(escape_control_chars(text).split())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_some(names: Sequence[str], most: int = 3) -> str:
    """`a, b, c and 2 more`."""
    named = ", ".join(names[:most])
    return f"{named} and {len(names) - most:,} more" if len(names) > most else named


def fold_numbers(numbers: Iterable[int]) -> str:
    """0, 1, 2 and 5 as `0-2,5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(map(str, run)) for run in runs)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if count >= 100 or unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def shell_lines(environment: Mapping[str, str]) -> str:
    """Lines that set these variables in a POSIX shell."""
    return "".join(f"export {key}={shlex.quote(value)}\n" for key, value in environment.items())
