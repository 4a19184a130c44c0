"""Readers for option values, as typed or as Python and TOML give them.

Each raises ValueError saying what it expected, and returns something that JSON can hold.
"""

from __future__ import annotations

import ipaddress
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from gpulaunch.base.text import format_size as format_size

Size = int | float
"""Bytes as an int, or a fraction of the whole as a float."""

_NUMBER = r"(\d+\.?\d*(?:e\d\d?)?|\.\d+)"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_UNIT = r"(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)"


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("expected some text")
    return value


def local_path(value: object) -> str:
    """Absolute, since later commands may run from elsewhere."""
    return os.path.abspath(os.path.expanduser(text(value)))


def host_path(value: object) -> str:
    """`~` is the home on each host; a relative path starts at the controller's directory."""
    path = text(value)
    return path if path.startswith("~") else os.path.abspath(path)


def program(value: object) -> str:
    return host_path(value) if "/" in text(value) else text(value)


def name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", str(value)):
        raise ValueError(
            "expected up to 64 letters, digits, '.', '_' or '-', a letter or digit first"
        )
    return str(value)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def choice(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return word

    return read


def count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", str(value).strip()):
        raise ValueError("expected a whole number, from 0 to 999999")
    return int(str(value))


def count_or_auto(value: object) -> int | None:
    return None if str(value).lower() == "auto" else count(value)


def port(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value).strip()) or int(str(value)) > 65535:
        raise ValueError("expected a port, from 0 to 65535")
    return int(str(value))


def port_range(value: object) -> list[int] | None:
    first, _, last = str(value).replace("-", ":").partition(":")
    if port(first) > port(last or first):
        raise ValueError("expected a port, or a rising range such as 9000:9100")
    return [port(first), port(last or first)] if port(first) else None


def interface(value: object) -> str:
    if "/" in text(value):
        try:
            ipaddress.ip_network(text(value), strict=False)
        except ValueError:
            raise ValueError(
                "expected a name such as ib0, or a network such as 10.0.0.0/24"
            ) from None
    return text(value)


def duration(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    typed = str(value).lower().replace(" ", "")
    clock = re.fullmatch(r"(\d+):(\d\d):(\d\d)", typed)
    if clock:
        return float(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    if len(typed) > 40 or not re.fullmatch(f"{_NUMBER}|(?:{_NUMBER}{_TIME_UNIT})+", typed):
        raise ValueError("expected a time such as 30s, 5m or 1h30m")
    parts = re.findall(f"{_NUMBER}{_TIME_UNIT}?", typed)
    return sum(float(n) * _SECONDS[unit if unit == "ms" else unit[:1]] for n, unit in parts)


def positive_duration(value: object) -> float:
    if not duration(value):
        raise ValueError("expected a time above zero")
    return duration(value)


def size(value: object) -> Size:
    typed = str(value).lower().replace(" ", "").replace("e+", "e")
    match = re.fullmatch(_NUMBER + r"(?:(%)|([kmgtp])(i?)b?|(b?))", typed)
    if match:
        number = float(match[1])
        if match[3]:
            return int(number * (1024 if match[4] else 1000) ** ("kmgtp".index(match[3]) + 1))
        fraction = number / 100 if match[2] else number
        if 0 < fraction <= 1 and not match[5]:
            return fraction
        if not match[2] and (number == 0 or number >= 1024):
            return int(number)
    raise ValueError("expected a size such as 13GB or 512MiB, or a fraction such as 0.8")


def byte_count(value: object) -> int:
    with suppress(ValueError):
        count = size(value)
        if isinstance(count, int):
            return count
    raise ValueError("expected a size such as 50GB or 512MiB")


def quota(value: object) -> int | float | None:
    """A count, or a percentage as a fraction."""
    typed = str(value).strip().lower()
    if re.fullmatch(_NUMBER + "%", typed) and 0 < float(typed[:-1]) <= 100:
        return float(typed[:-1]) / 100
    if re.fullmatch(r"0*[1-9][0-9]*|all", typed):
        return None if typed == "all" else int(typed)
    raise ValueError("expected a number of workers, or a percentage such as 90%")


def devices(value: object) -> str | list[str]:
    from gpulaunch.hostfile import parse_devices

    typed = ",".join(map(str, _items(value)))
    return typed.lower() if typed.lower() in ("free", "all") else list(parse_devices(typed))


def modules(value: object) -> list[str]:
    names = words(value)
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("expected names of modules, such as torch,cudf")
    return names


def variables(value: object) -> dict[str, str]:
    """`KEY=VALUE`, or `KEY` for the controller's own value. Messages never quote a value."""
    if isinstance(value, Mapping):
        if any(isinstance(item, Mapping | list) for item in value.values()):
            raise ValueError("expected text or a number for each variable")
        value = [key if item is None else f"{key}={item}" for key, item in value.items()]
    found = {}
    for item in _items(value):
        key, equals, content = str(item).partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key) or "\0" in content:
            raise ValueError("expected KEY or KEY=VALUE, with a KEY of letters, digits and '_'")
        if not equals and key not in os.environ:
            raise ValueError(f"{key} is not set here; export it, or give {key}=VALUE")
        found[key] = content if equals else os.environ[key]
    return found


def each(read: Callable[[object], str]) -> Callable[[object], list[str]]:
    return lambda value: [read(item) for item in _items(value)]


def keywords(value: object) -> dict[str, Any]:
    try:
        table = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError):
        table = None
    if not isinstance(table, dict):
        raise ValueError("expected a table of keywords whose values JSON can hold")
    return table


def words(value: object) -> list[str]:
    """The items of a list, or of a text with commas or spaces between them."""
    return ",".join(map(str, _items(value))).replace(",", " ").split()


def _items(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]
