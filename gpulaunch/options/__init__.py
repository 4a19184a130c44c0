"""Options: flags or keywords first, then `GPULAUNCH_*` variables, then a TOML file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from gpulaunch import features
from gpulaunch.errors import OptionError, Problem
from gpulaunch.textfile import FileTooLargeError, read_text

from .declaration import EVERY_COMMAND, PYTHON_API, Declaration, declared_by, flag
from .table import Options
from .values import keywords, variables

__all__ = [
    "OptionSource",
    "Options",
    "all_options",
    "check_consistency",
    "declarations",
    "flag",
    "is_stated",
    "names_by_spelling",
    "resolve",
    "sources",
    "stated_in",
    "taken_by",
]

PREFIX = "GPULAUNCH_"
_NOT_OPTIONS = ("config", "job_id", "job_attempt")
"""Every job has the last two, and may run gpulaunch itself."""
_MAX_CONFIG_MEBIBYTES = 1


@dataclass(frozen=True)
class OptionSource:
    """Raw values by Python name, and how the user would spell such a name there."""

    values: Mapping[str, Any]
    spell: Callable[[str], str] = str
    place: str = ""


@cache
def all_options() -> type[Options]:
    """The class that has every feature's options."""
    found = (each for module in features.modules("options") for each in vars(module).values())
    kinds = tuple(dict.fromkeys(each for each in found if each in Options.__subclasses__()))
    return dataclass(frozen=True)(type("AllOptions", kinds, {}))


@cache
def declarations() -> dict[str, Declaration]:
    return declared_by(all_options())


@cache
def names_by_spelling() -> dict[str, str]:
    """Each option's name, by that name and by its aliases."""
    return {alias: name for name, each in declarations().items() for alias in (name, *each.aliases)}


def taken_by(command: str) -> frozenset[str]:
    """The Python names, with aliases, of the options of a command, of `Cluster` or of `connect`."""
    matches = {command} if command in PYTHON_API else {command, EVERY_COMMAND}
    return frozenset(
        spelling
        for spelling, name in names_by_spelling().items()
        if matches.intersection(declarations()[name].commands)
    )


def sources(
    given: OptionSource, config: str | os.PathLike[str] | None, notice: Callable[[str], None]
) -> list[OptionSource]:
    """All that the user has said, the strongest first."""
    environment = {}
    for key, value in os.environ.items():
        name = key.removeprefix(PREFIX).lower()
        if key.startswith(PREFIX) and value and name not in _NOT_OPTIONS:
            if name in names_by_spelling():
                environment[name] = _from_variable(declarations()[names_by_spelling()[name]], value)
            else:
                notice(f"{key} is ignored, as it is not an option: {_advice(name, _variable)}")
    found = [given, OptionSource(environment, _variable)]
    path = config or os.environ.get(PREFIX + "CONFIG")
    if path:
        found.append(_read_toml(os.fspath(path)))
    return found


def resolve(layers: Iterable[OptionSource]) -> Options:
    """The options that these sources give. Raises one OptionError with all that is wrong."""
    chosen: dict[str, Any] = {}
    problems = []
    for source in _with_keywords_lifted(layers):
        # The hosts are one choice, however it is spelt: a stronger source settles it.
        has_hosts = bool(chosen.get("hosts") or chosen.get("hostfile"))
        for key, raw in source.values.items():
            where = source.place + source.spell(key)
            name = names_by_spelling().get(key)
            if name is None:
                problems.append(Problem(where, "is not an option", _advice(key, source.spell)))
            elif raw is not None and not (has_hosts and name in ("hosts", "hostfile")):
                declaration = declarations()[name]
                try:
                    value = declaration.read(raw)
                except ValueError as error:
                    shown = raw[0] if isinstance(raw, list) and len(raw) == 1 else raw
                    got = "" if declaration.secret else f" (got {shown!r:.80})"
                    problems.append(Problem(where, f"{error}{got}"))
                else:
                    if declaration.read is variables:  # These add up, key by key.
                        chosen[name] = value | chosen.get(name, {})
                    chosen.setdefault(name, value)
    if problems:
        raise OptionError(*problems)
    return all_options()(**chosen)


def stated_in(layers: Iterable[OptionSource]) -> set[str]:
    """The options that the user gave in these sources, as opposed to leaving their defaults."""
    return {
        names_by_spelling().get(key, key)
        for source in _with_keywords_lifted(layers)
        for key, raw in source.values.items()
        if raw is not None
    }


def is_stated(name: str, layers: Iterable[OptionSource]) -> bool:
    return name in stated_in(layers)


def check_consistency(options: Options) -> None:
    problems = list(options.contradictions())
    if problems:
        raise OptionError(*problems)


def _with_keywords_lifted(layers: Iterable[OptionSource]) -> Iterator[OptionSource]:
    """Each source, followed by the options that the keywords in its tables stand for."""
    for source in layers:
        values = dict(source.values)
        lifted = []
        for table, declaration in declarations().items():
            if not declaration.lifts:
                continue
            if isinstance(values.get(table), str):
                with suppress(ValueError):  # `resolve` reports it.
                    values[table] = keywords(values[table])
            if isinstance(values.get(table), Mapping):
                rest = values[table] = dict(values[table])
                found = {
                    name: rest.pop(key) for key, name in declaration.lifts.items() if key in rest
                }
                place = f"{source.place}{source.spell(table)}, as "
                lifted.append(OptionSource(found, source.spell, place))
        yield replace(source, values=values)
        yield from lifted


def _from_variable(declaration: Declaration, text: str) -> Any:
    """A variable's value. A JSON list stands for a repeated flag."""
    if declaration.repeatable and text.lstrip().startswith("["):
        with suppress(ValueError):
            return json.loads(text)
    return text


def _variable(name: str) -> str:
    return PREFIX + name.upper()


def _advice(name: str, spell: Callable[[str], str]) -> str:
    import difflib

    for kind in all_options().__mro__:
        if name in vars(kind).get("INSTEAD", ()):
            return str(vars(kind)["INSTEAD"][name])
    nearest = difflib.get_close_matches(name, names_by_spelling(), n=1, cutoff=0.4)
    return f"the nearest is {spell(nearest[0])}" if nearest else "see `gpulaunch start --help`"


def _read_toml(path: str) -> OptionSource:
    import tomllib

    try:
        table = tomllib.loads(read_text(path, _MAX_CONFIG_MEBIBYTES))
    except FileTooLargeError as error:
        raise OptionError(Problem(path, str(error), "check that this is the config file")) from None
    except OSError as error:
        raise OptionError(Problem(path, f"cannot be read: {error.strerror}")) from None
    except UnicodeError:
        raise OptionError(Problem(path, "is not UTF-8 text", "save it as UTF-8")) from None
    except (ValueError, RecursionError) as error:
        fix = 'write one `key = "value"` a line, with plain spaces, and text in straight quotes'
        raise OptionError(Problem(path, f"is not valid TOML: {error}", fix)) from None

    headings = {each.group.lower() for each in declarations().values()}
    values: dict[str, Any] = {}
    for key, value in table.items():
        # Keys may stand under their heading in --help, such as [network].
        is_heading = key.lower() in headings and isinstance(value, dict)
        settings = value if is_heading else {key: value}
        for spelling, item in settings.items():
            name = spelling.lower().replace("-", "_")
            name = names_by_spelling().get(name, name)
            if name in values:
                raise OptionError(Problem(f"{path}: {spelling}", "is set twice", "keep one"))
            values[name] = item
    return OptionSource(values, lambda name: name.replace("_", "-"), f"{path}: ")
