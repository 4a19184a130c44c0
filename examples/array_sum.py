"""Sum a large array on whatever workers there are.

gpulaunch run hostfiles/localhost -- python examples/array_sum.py
"""

import dask.array as da
from distributed import Client

with Client() as client:  # `gpulaunch run` tells it where to go.
    total = da.ones((10_000, 10_000), chunks=2_000).sum().compute()
    print(f"{len(client.nthreads())} workers summed 100,000,000 ones: {total:,.0f}")
