"""What a person would see of a command in a pseudo-terminal."""

import contextlib
import re

import pexpect
import pyte
from lab import wait_until

_UNKNOWN_TO_PYTE = re.compile(r"\x1b\[(?:[<>]\d*u|\?\d+\$p)")
_DIM, _ITALIC = 2, 3


class _Screen(pyte.Screen):
    """pyte has no dim text, and the dashboard no italics: one stands for the other."""

    def select_graphic_rendition(self, *codes, **options):
        super().select_graphic_rendition(*(_ITALIC if code == _DIM else code for code in codes))


class TerminalScreen:
    def __init__(self, terminal):
        self.terminal = terminal
        self.output = ""
        self.screen = _Screen(*reversed(terminal.getwinsize()))
        self._stream = pyte.Stream(self.screen)

    def text(self):
        """The screen, after all that has been written so far."""
        fresh = ""
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            while len(fresh) < 2**18:
                fresh += self.terminal.read_nonblocking(2**16, timeout=0.02)
        self.output += fresh
        self._stream.feed(_UNKNOWN_TO_PYTE.sub("", fresh))
        return "\n".join(self.screen.display)

    def wait_for(self, pattern):
        __tracebackhide__ = True
        try:
            return wait_until(lambda: re.search(pattern, self.text()), repr(pattern))
        except AssertionError:
            raise AssertionError(f"{pattern!r} never came on screen:\n{self.text()}") from None

    def wait_for_exit(self):
        wait_until(lambda: self.text() and not self.terminal.isalive(), "the command to end")
        self.text()
        return self.terminal.exitstatus
