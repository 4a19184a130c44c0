"""Sets up a scheduler's or worker's GPU: UCX, the CUDA context, RMM and cuDF's serializers."""

from __future__ import annotations

import atexit
import ctypes
import os
from importlib import import_module
from importlib.util import find_spec

from ..messages import DaskProcessSpec, Rmm
from . import compat


def set_up(spec: DaskProcessSpec) -> None:
    if spec["keywords"]["protocol"] == "ucx":
        if os.environ.get("CUDA_VISIBLE_DEVICES") and find_spec("pynvml"):
            # UCX's start needs NVML even where the plan has turned off Dask's use of it.
            import_module("pynvml").nvmlInit()
        # UCX makes the context as it starts, and warns if there is one already.
        compat.start_ucx()
    if spec["cuda_context"]:
        create_context()
    if spec["rmm"]:
        use_rmm(spec["rmm"], spec["name"])
    if os.environ.get("CUDF_SPILL", "").lower() in ("on", "true", "1"):
        use_spill_aware_serializers()
    if spec["memcheck"] and find_spec("cupy"):
        import cupy

        cupy.cuda.set_allocator(None)  # Its pool would hide overruns from memcheck.


def create_context() -> None:
    """Make a context on the first visible GPU through the driver, which needs no package."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        code = getattr(driver, function)(*arguments)
        if code:
            name = ctypes.c_char_p()
            driver.cuGetErrorName(code, ctypes.byref(name))
            error = name.value.decode() if name.value else code
            raise RuntimeError(f"no CUDA context could be made: {function} gave {error}")

    device = ctypes.c_int()
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)


def use_rmm(settings: Rmm, process_name: str) -> None:
    import rmm

    pool = settings["pool_size"]
    maximum = settings["maximum_pool_size"]
    if settings["asynchronous"]:
        resource = rmm.mr.CudaAsyncMemoryResource(
            initial_pool_size=pool, release_threshold=settings["release_threshold"]
        )
        if maximum:
            resource = rmm.mr.LimitingResourceAdaptor(resource, allocation_limit=maximum)
        rmm.mr.set_current_device_resource(resource)
    else:
        rmm.reinitialize(
            pool_allocator=pool is not None,
            managed_memory=settings["managed"],
            initial_pool_size=pool,
            maximum_pool_size=maximum,
        )
    if settings["track_allocations"]:
        tracker = rmm.mr.TrackingResourceAdaptor(rmm.mr.get_current_device_resource())
        rmm.mr.set_current_device_resource(tracker)
    if settings["log_directory"]:
        directory = os.path.expanduser(settings["log_directory"])
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            raise RuntimeError(f"--rmm-log-directory cannot be made: {error}") from None
        # RMM empties a file that exists, so the pid keeps the log of a worker that crashed.
        rmm.enable_logging(os.path.join(directory, f"rmm_log_{process_name}_{os.getpid()}.txt"))
        atexit.register(rmm.mr.get_current_device_resource().flush)
    if "cupy" in settings["libraries"]:
        import cupy
        from rmm.allocators.cupy import rmm_cupy_allocator

        cupy.cuda.set_allocator(rmm_cupy_allocator)
    if "torch" in settings["libraries"]:
        import torch
        from rmm.allocators.torch import rmm_torch_allocator

        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)


def use_spill_aware_serializers() -> None:
    """Send cuDF objects as pickles, and read them in any form.

    With cuDF's spilling on, importing dask_cuda turns off Dask's cuDF serializers, which would
    pin objects on the GPU. A client may or may not have imported it, and must work either way.
    """
    from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
    from distributed.protocol.serialize import dask_deserialize, dask_serialize

    def register_deserializers() -> None:
        # cuDF's own module for this would register the serializers as well.
        base = import_module("cudf.core.abc").Serializable
        cuda_deserialize.register(base, base.device_deserialize)
        dask_deserialize.register(base, base.host_deserialize)

    if find_spec("dask_cuda"):
        import_module("dask_cuda")  # Now, or a task that imports it would undo what follows.
    for package in ("cudf", "dask_cudf"):
        for registry in (cuda_serialize, dask_serialize):
            registry.register_lazy(package, lambda: None)
        for registry in (cuda_deserialize, dask_deserialize):
            registry.register_lazy(package, register_deserializers)
