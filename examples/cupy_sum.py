"""Sum a CuPy-backed Dask array, on a cluster that the script starts for itself.

python examples/cupy_sum.py hostfile --nvlink --infiniband --interface ib0 --pool 13GB
"""

import argparse
import time

import dask
import dask.array as da
from distributed import Client

import gpulaunch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("hostfile")
parser.add_argument("--nvlink", action="store_true", help="over UCX, with NVLink")
parser.add_argument("--infiniband", action="store_true", help="over UCX, with InfiniBand")
parser.add_argument("--interface", help="such as ib0")
parser.add_argument("--pool", help="each worker's RMM pool, such as 13GB or 0.8")
parser.add_argument("--size", type=int, default=10_000, help="rows and columns")
arguments = parser.parse_args()

cluster = gpulaunch.Cluster(
    arguments.hostfile,
    arch="gpu",
    protocol="ucx" if arguments.nvlink or arguments.infiniband else "tls",
    enable_nvlink=arguments.nvlink,
    enable_infiniband=arguments.infiniband,
    interface=arguments.interface,
    rmm_pool_size=arguments.pool,
)
with cluster, Client(cluster), dask.config.set({"array.backend": "cupy"}):
    ones = da.ones((arguments.size, arguments.size), chunks=2_500)
    begun = time.perf_counter()
    total = float((ones + ones.T).sum().compute())  # The transpose moves chunks between workers.
    seconds = time.perf_counter() - begun
    print(f"sum {total:,.0f} in {seconds:.2f} s over {cluster.scheduler_address}")
