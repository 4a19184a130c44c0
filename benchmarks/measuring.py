"""What the benchmarks share: the test lab, clocks, and a table of medians."""

import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import lab

__all__ = [
    "Samples",
    "add_arch_option",
    "bytes_sent",
    "client_variables",
    "lab",
    "make_room",
    "memory_of",
    "peer",
    "timed",
    "wait_for_ready",
]


def add_arch_option(parser):
    advice = "`cpu` is the default beside a real GPU, which every test host would take for its own"
    default = "cpu" if os.path.exists("/dev/nvidiactl") else "auto"
    parser.add_argument("--arch", choices=["auto", "cpu"], default=default, help=advice)


def client_variables(driver):
    """Those with which a plain `Client()` finds the cluster."""
    words = shlex.split(driver.gpulaunch("env").stdout)
    return dict(word.split("=", 1) for word in words if word != "export")


def peer(name, *arguments):
    return [
        sys.executable,
        str(Path(__file__).parent / "peers" / f"{name}.py"),
        *map(str, arguments),
    ]


def timed(action, *arguments, **keywords):
    begun = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - begun


def wait_for_ready(process: subprocess.Popen, output=None, sign="ready", timeout=60):
    """The words after the sign in its output. What else it prints is read and dropped."""
    output = output or process.stdout
    watchdog = threading.Timer(timeout, process.kill)
    watchdog.start()
    try:
        for line in output:
            if os.fsdecode(line).startswith(sign):
                threading.Thread(target=output.read, daemon=True).start()
                return os.fsdecode(line).removeprefix(sign).split()
    finally:
        watchdog.cancel()
    raise TimeoutError(f"never got ready: {process.args}")


def make_room(mebibytes):
    """Write and delete a file of that size, whose memory the next files then get.

    A virtual machine gives free memory back, and to fetch it again takes longer than any copy.
    """
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(mebibytes):
            file.write(bytes(2**20))


def memory_of(processes):
    """PSS in MiB: a shared page is split among those who share it."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def bytes_sent(host):
    """Whole packets, so with the headers and with SSH's own handshake."""
    rows = Path(f"/proc/{host.init_pid}/net/dev").read_text().splitlines()
    return next(int(row.partition(":")[2].split()[8]) for row in rows if "eth0:" in row)


class Samples:
    """Prints each as it comes, and the tables when its `with` block ends, even by an error."""

    def __init__(self):
        self._tables = defaultdict(lambda: defaultdict(list))

    def __enter__(self):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # As from `timeout`.
        return self

    def __exit__(self, *exception):
        self.print()

    def median(self, table, row):
        return statistics.median(self._tables[table][row])

    def add(self, table, row, value):
        self._tables[table][row].append(value)
        print(f"{table}, {row}: {value:.4g}", file=sys.stderr, flush=True)

    def print(self):
        """As Markdown. Ratios are to each table's first row."""
        for table, rows in self._tables.items():
            print(f"\n| {table} | Median | Range | Ratio |\n|---|--:|--:|--:|")
            base = statistics.median(next(iter(rows.values())))
            for row, values in rows.items():
                median, spread = statistics.median(values), map(_short, (min(values), max(values)))
                ratio = f"{median / base:.2f}" if base else "–"
                print(f"| {row} | {_short(median)} | {'–'.join(spread)} | {ratio} |")


def _short(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
