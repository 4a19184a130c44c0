"""Merge two tables across the cluster, with cuDF where it is installed, else with pandas.

gpulaunch run hostfile --protocol ucx --enable-nvlink -- python examples/merge.py
"""

import argparse
import time
from importlib import import_module
from importlib.util import find_spec

import dask.dataframe as dd
import numpy as np
from distributed import Client, wait


def partition(number, library, rows, parts, column):
    """Every key is in each table once, and in another partition of it."""
    if column == "left":
        keys = np.arange(number * rows, (number + 1) * rows)
    else:
        keys = np.arange(number, rows * parts, parts)
    values = np.random.default_rng(number).random(rows)
    return import_module(library).DataFrame({"key": keys, column: values})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000, help="in each table")
    rows = parser.parse_args().rows
    library = "cudf" if find_spec("dask_cudf") else "pandas"

    with Client() as client:
        parts = 2 * len(client.nthreads())
        shape = {"library": library, "rows": rows // parts, "parts": parts}
        left, right = (
            dd.from_map(partition, range(parts), **shape, column=column).persist()
            for column in ("left", "right")
        )
        wait([left, right])
        size = sum(int(table.memory_usage(index=False).sum().compute()) for table in (left, right))

        begun = time.perf_counter()
        merged = len(left.merge(right, on="key", broadcast=False).persist())
        seconds = time.perf_counter() - begun
        print(f"{library}: {merged:,} rows merged in {seconds:.2f} s")
        print(f"throughput: {size / seconds / 1e6:,.1f} MB/s")


if __name__ == "__main__":
    main()
