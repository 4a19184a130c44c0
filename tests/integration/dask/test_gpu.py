"""What only a real card can show. Every cluster here is started through real SSH."""

import sys
from pathlib import Path

import pytest
from lab import wait_until

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[3] / "examples"
MIB = 2**20


def used_memory(machine):
    code = """
        import pynvml
        pynvml.nvmlInit()
        print(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used)
    """
    return int(machine.python(code))


@pytest.fixture
def hostfile(machine):
    """Also checks that the test gives back all of the GPU's memory."""
    before = used_memory(machine)
    yield machine.hostfile(f"{machine.ssh_host} devices=0\n")
    machine.gpulaunch("stop")
    wait_until(lambda: used_memory(machine) <= before, "the GPU's memory to be released")


def test_a_cupy_array_is_summed_and_the_memory_released(machine, hostfile):
    before = used_memory(machine)
    print(machine.gpulaunch("start", hostfile).stdout)
    assert used_memory(machine) > before + 100 * MIB  # The context.
    total = machine.client("""
        import dask, dask.array as da
        client.submit(print, "hello from the card").result()
        with dask.config.set({"array.backend": "cupy"}):
            ones = da.ones((10_000, 10_000), chunks=2_500)
        assert type(ones._meta).__module__.startswith("cupy")
        float(ones.sum().compute())
    """)
    assert total == 10**8
    during = used_memory(machine)
    print(machine.gpulaunch("status").stdout)
    assert "\nhello from the card\n" in machine.gpulaunch("logs", "--worker", "0").stdout
    print(machine.gpulaunch("stop").stdout)
    after = used_memory(machine)
    print(f"sum {total:,.0f}; NVML used MiB: {before // MIB}, {during // MIB}, {after // MIB}")
    assert after <= before


def test_a_cpu_worker_leaves_the_driver_alone_although_rmm_is_installed(machine):
    machine.gpulaunch("start", machine.hostfile(f"{machine.ssh_host} workers=1\n"), "--arch=cpu")
    has_rmm, mapped = machine.client("""
        import sys
        client.submit(lambda: ("rmm" in sys.modules, open("/proc/self/maps").read())).result()
    """)
    assert has_rmm
    assert "libcuda.so" not in mapped


@pytest.mark.parametrize("allocator", [[], ["--rmm-async", "--rmm-release-threshold", "8GiB"]])
def test_cupy_and_torch_allocate_from_the_pool(machine, hostfile, allocator):
    before = used_memory(machine)
    libraries = "--set-rmm-allocator-for-libs=cupy,torch"
    machine.gpulaunch("start", hostfile, "--rmm-pool-size", "4GiB", libraries, *allocator)
    with_pool = used_memory(machine)
    print(f"NVML sees {(with_pool - before) // MIB} MiB with a 4096 MiB pool")
    assert 4096 * MIB < with_pool - before < 5120 * MIB
    machine.client("""
        def allocate(dask_worker):
            import cupy, torch
            dask_worker.kept = cupy.empty(2**30, "u1"), torch.empty(2**28, device="cuda")
        len(client.run(allocate))
    """)
    assert used_memory(machine) - with_pool < 512 * MIB


def test_the_pool_stops_at_its_maximum_and_the_scheduler_has_its_own(machine, hostfile):
    before = used_memory(machine)
    pools = ["--rmm-pool-size=1GiB", "--rmm-maximum-pool-size=2GiB"]
    machine.gpulaunch("start", hostfile, *pools, "--scheduler-rmm-pool-size=3GiB")
    assert "hold an RMM pool" in machine.gpulaunch("exec", "--gpus=1", "--", "true").stderr
    assert used_memory(machine) - before > 4096 * MIB
    error = machine.client("""
        def too_much():
            import cupy
            cupy.empty(3 * 2**30, "u1")
        repr(client.submit(too_much).exception())
    """)
    assert "MemoryError" in error


def test_a_large_pool_can_replace_itself_but_not_join_another(machine, hostfile):
    machine.gpulaunch("start", hostfile, "--rmm-pool-size", "0.7")
    again = machine.gpulaunch("start", hostfile, "--rmm-pool-size", "0.7")
    assert "stopped the running earlier cluster" in again.stderr
    other = machine.gpulaunch("start", hostfile, "--rmm-pool-size=0.7", "--name=b", check=False)
    print(other.stderr)
    assert other.returncode == 1
    assert "too little for an RMM pool" in other.stderr


def test_results_spill_from_device_to_host_to_disk(machine, hostfile):
    machine.gpulaunch("start", hostfile, "--device-memory-limit=600MiB", "--memory-limit=4GiB")
    places, total = machine.client("""
        import cupy, distributed
        arrays = client.map(lambda n: cupy.full(2**25, n, "f8"), range(20))
        distributed.wait(arrays)
        def count(dask_worker):
            data = dask_worker.data
            return [len(data.device), len(data.host), len(data.disk)]
        [*client.run(count).values(), sum(client.gather(client.map(lambda a: float(a[0]), arrays)))]
    """)
    print("arrays of 256 MiB on device, host, disk:", places)
    assert places[0] == 2 and places[1] and places[2]
    assert total == sum(range(20))


def test_the_cupy_example_runs_over_ucx(machine, hostfile):
    example = EXAMPLES / "cupy_sum.py"
    output = machine.run(sys.executable, example, hostfile, "--nvlink", "--pool", "4GB").stdout
    print(output)
    assert "sum 200,000,000" in output and "ucx://" in output


def test_ucx_keeps_the_pool_and_uses_cuda_transports(machine, hostfile):
    flags = ["--protocol=ucx", "--enable-nvlink", "--rmm-pool-size=2GiB"]
    machine.gpulaunch("start", hostfile, *flags, env={"DASK_DISTRIBUTED__RMM__POOL_SIZE": "1GiB"})
    found = machine.client("""
        def look():
            import rmm, ucxx
            return ucxx.get_config()["TLS"], rmm.mr.get_current_device_resource().pool_size()
        [*client.run(look).values(), client.run_on_scheduler(look)]
    """)
    assert found == [["tcp,cuda_copy,cuda_ipc", 2**31], ["tcp,cuda_copy,cuda_ipc", 2**30]]
    assert "CUDA context" not in machine.gpulaunch("logs").stdout  # As UCX warns of one made early.


def test_plain_ucx_starts_with_a_context(machine, hostfile):
    machine.gpulaunch("start", hostfile, "--protocol=ucx")
    made_by_ucx, total = machine.client("""
        def look():
            import distributed_ucxx.ucxx as backend
            return backend.cuda_context_created is not False
        import cupy
        array = client.submit(cupy.ones, 2**20).result()
        [[*client.run(look).values(), client.run_on_scheduler(look)], float(array.sum())]
    """)
    assert made_by_ucx == [True, True] and total == 2**20
    assert "CUDA context" not in machine.gpulaunch("logs").stdout


@pytest.mark.parametrize("allocator", [[], ["--rmm-pool-size=1GiB"], ["--rmm-async"]])
def test_allocations_are_tracked_and_their_log_survives_the_stop(machine, hostfile, allocator):
    flags = ["--rmm-track-allocations", "--rmm-log-directory=~/rmm logs", *allocator]
    machine.gpulaunch("start", hostfile, *flags)
    ((used, log),) = machine.client("""
        def allocate(dask_worker):
            import cupy, rmm
            from distributed.diagnostics.rmm import real_time
            dask_worker.kept = cupy.empty(3 * 2**20, "u1")
            return real_time()["rmm-used"], rmm.get_log_filenames()[0]
        client.run(allocate).values()
    """)
    assert used == 3 * MIB and Path(log).parent.name == "rmm logs"
    machine.gpulaunch("stop")
    assert f",{3 * MIB}," in machine.controller.path(log).read_text()


@pytest.mark.parametrize("protocol", ["tcp", "ucx"])
def test_dask_cudas_merge_benchmark_runs_on_the_card(machine, hostfile, protocol):
    machine.gpulaunch("start", hostfile, f"--protocol={protocol}")
    address = machine.status()["scheduler"]["address"]
    benchmark = [sys.executable, "-m", "dask_cuda.benchmarks.local_cudf_merge", "-t", "cpu"]
    output = machine.run(*benchmark, "--scheduler-address", address, "-c", "100000").stdout
    print(output)
    assert "Throughput" in output


def test_memcheck_finds_an_overrun_despite_a_pool(machine, hostfile):
    started = machine.gpulaunch("start", hostfile, "--memcheck", "--rmm-pool-size", "4GB")
    assert "memcheck is on" in started.stderr
    run_example = ["exec", "--", "python", str(EXAMPLES / "overrun.py")]
    assert "sum 100" in machine.gpulaunch(*run_example, "--fixed").stdout
    assert machine.status()["workers"][0]["findings"] == 0

    machine.gpulaunch(*run_example)
    wait_until(lambda: machine.status()["workers"][0]["findings"] == 1, "the finding")
    log = machine.gpulaunch("logs", "--worker", "0", "--level", "error").stdout
    print(log[:900])
    assert "Invalid __global__ write of size 8" in log
    assert "gpu0: 1 finding\n" in machine.gpulaunch("stop").stdout
    assert "ERROR SUMMARY: 1 error" in machine.gpulaunch("logs", "--worker", "0").stdout


@pytest.mark.parametrize(("arguments", "status"), [([], 1), (["--fixed"], 0)])
def test_run_fails_only_with_findings(machine, hostfile, arguments, status):
    command = [sys.executable, str(EXAMPLES / "overrun.py"), *arguments]
    result = machine.gpulaunch("run", hostfile, "--mode=debug", "--", *command, check=False)
    assert result.returncode == status, result.stderr
    assert f"gpu0: {status} finding" in result.stderr


def test_a_crashed_worker_comes_back_on_its_gpu_with_its_pool(machine, hostfile):
    machine.gpulaunch("start", hostfile, "--rmm-pool-size", "0.8")
    machine.process(machine.status()["workers"][0]["pid"]).kill()

    def is_back():
        worker = machine.status()["workers"][0]
        return worker["restarts"] and worker["state"] == "running"

    wait_until(is_back, "the worker to return")
    assert (
        machine.client("import cupy; client.submit(lambda: int(cupy.ones(9).sum())).result()") == 9
    )
    print(machine.gpulaunch("logs", "--worker", "0", "--grep", "gpu0 ", "--json").stdout)
