"""A kernel that writes 8 bytes past the end of its array, for memcheck to find.

gpulaunch run hostfile --memcheck -- python examples/overrun.py
gpulaunch run hostfile --memcheck -- python examples/overrun.py --fixed
"""

import sys

from distributed import Client

KERNEL = r"""
extern "C" __global__ void fill(double* values, int last) {
    if (threadIdx.x <= last) values[threadIdx.x] = 1.0;
}
"""


def fill(size, last):
    import cupy

    values = cupy.empty(size)
    cupy.RawKernel(KERNEL, "fill")((1,), (256,), (values, cupy.int32(last)))
    return float(values.get().sum())


with Client() as client:
    size = 100
    last = size - 1 if "--fixed" in sys.argv else size
    print("sum", client.submit(fill, size, last).result())
