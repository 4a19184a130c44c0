"""What the chaos runs share: their counts, and their command line."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from lab import Lab


@dataclass
class Counts:
    """A subclass adds a field for each kind of harm."""

    faults: Counter = field(default_factory=Counter)

    @property
    def harm(self):
        return {key: value for key, value in vars(self).items() if key != "faults"}


def main(kind, description, rounds, evidence):
    """Returns the exit status. The command `evidence` is shown if anything has gone wrong."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    begun = time.monotonic()
    is_harmed = True
    with tempfile.TemporaryDirectory() as folder, Lab(shared=[folder]) as lab:
        try:
            chaos = kind(lab, arguments.seed, Path(folder))
            figures = chaos.run(arguments.rounds, lambda line: print(line, flush=True))
            is_harmed = any(figures.harm.values())
        finally:
            if is_harmed:
                print(lab.gpulaunch(*evidence, check=False).stdout, file=sys.stderr)
    print(f"{arguments.rounds} rounds, seed {arguments.seed}, {time.monotonic() - begun:.0f} s")
    for name, count in (*sorted(figures.faults.items()), *figures.harm.items()):
        print(f"{count:4} {name.replace('_', ' ')}")
    return int(is_harmed)
