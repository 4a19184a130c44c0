"""One word that names hosts: `[user@]name[:N]`, where the name may hold ranges or be an address."""

from __future__ import annotations

import ipaddress
import itertools
import math
import re
from dataclasses import dataclass

from .errors import MAX_HOSTS, LineError, TooManyHostsError, quoted
from .values import parse_user

# Nothing here means anything to a shell, and no name starts like an option or a path.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_NUMERIC = re.compile(r"[0-9.]+")
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = re.compile(rf"{_OCTET}(?:\.{_OCTET}){{3}}")
_IPV6 = re.compile(r"[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*(?:%[\w.-]{1,32})?", re.ASCII | re.I)
_TRAILING_NUMBER = re.compile(r"(.+):([0-9]{1,9})")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,30})(?:-([0-9]{1,30})(?:/([1-9][0-9]{0,8}))?)?")


@dataclass(slots=True)
class HostPattern:
    """A word that names hosts, and the names that it expands to."""

    word: str
    names: list[str]
    user: str | None = None
    number: int | None = None
    """The N of `host:N`: a port or a count."""

    @property
    def is_address(self) -> bool:
        return ":" in self.names[0] or bool(_IPV4.fullmatch(self.names[0]))

    @property
    def is_bare(self) -> bool:
        """Whether the word is one name or address and nothing else."""
        return self.word == self.names[0]


def parse_pattern(word: str) -> HostPattern:
    if _NAME.fullmatch(word):
        return HostPattern(word, [_checked(word, word)])
    if word.startswith("-") or "://" in word:
        raise _not_a_name(word)
    user, at, name = word.rpartition("@")
    number = None
    suffixed = _TRAILING_NUMBER.fullmatch(name)
    if suffixed and not _IPV6.fullmatch(name):
        name = suffixed[1]
        number = int(suffixed[2])
    return HostPattern(word, _names(name, word), parse_user(user) if at else None, number)


def _names(name: str, word: str) -> list[str]:
    address = name[1:-1] if name.startswith("[") and name.endswith("]") else name
    if not _IPV6.fullmatch(address):
        return [_checked(one, word) for one in _expand(name)]
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        fix = "write 2001:db8::1, or with a port [2001:db8::1]:2222"
        raise LineError(f"{quoted(word)} is not an IPv6 address", fix) from None
    return [address]


def _checked(name: str, word: str) -> str:
    if not _NAME.fullmatch(name) or ".." in name:
        raise _not_a_name(word)
    # The resolver would take 4 for 0.0.0.4 and 010 for 8, and reach some other machine.
    if _NUMERIC.fullmatch(name) and not _IPV4.fullmatch(name):
        fix = "write a name, or four numbers from 0 to 255 without leading zeros"
        raise LineError(f"{quoted(name)} is neither a host name nor an IPv4 address", fix)
    return name


def _not_a_name(word: str) -> LineError:
    if "://" in word:
        fix = "leave out the part up to ://"
    elif ";" in word:
        fix = "put spaces or commas between names, and # before a comment"
    elif "[" in word or "]" in word or "{" in word or "*" in word:
        fix = "write a range as gpu[01-04,07]"
    else:
        fix = "write [user@]name, in up to 253 ASCII letters, digits and . _ -, with no - first"
    return LineError(f"{quoted(word)} is not a host name", fix)


def _expand(pattern: str) -> list[str]:
    """The names of `r[1-2]n[07,01-03]` in the order written, which decides the master.

    ClusterShell's NodeSet would sort them, and would build them all before they can be counted.
    """
    pieces = _BRACKETS.split(pattern)
    texts = pieces[::2]
    brackets = pieces[1::2]
    if not _NAME.fullmatch("0".join(texts)):
        raise _not_a_name(pattern)
    spans = [_spans(bracket) for bracket in brackets]
    if math.prod(sum(len(numbers) for numbers, _ in group) for group in spans) > MAX_HOSTS:
        raise TooManyHostsError
    choices = [
        [str(n).zfill(width) for numbers, width in group for n in numbers] for group in spans
    ]
    return list(itertools.starmap("{}".join(texts).format, itertools.product(*choices)))


def _spans(bracket: str) -> list[tuple[range, int]]:
    """The numbers of each span between one pair of brackets, and their width."""
    if bracket.count(",") >= MAX_HOSTS:
        raise TooManyHostsError
    spans = []
    for text in bracket.split(","):
        span = _SPAN.fullmatch(text.strip())
        if not span or not _is_ascending(span[1], span[2] or span[1]):
            fix = "write numbers from low to high, padded alike: gpu[01-04,07]"
            raise LineError(f"{quoted(text)} is not a range", fix)
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1, int(span[3] or 1))
        if numbers[MAX_HOSTS:]:
            raise TooManyHostsError
        spans.append((numbers, len(span[1])))
    return spans


def _is_ascending(first: str, last: str) -> bool:
    return int(first) <= int(last) and str(int(last)).zfill(len(first)) == last
