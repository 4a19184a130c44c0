"""Which GPUs get a worker, and what each worker sees."""

import dataclasses

import pytest
from made_up_hosts import GiB, devices, make_gpu, make_host, make_plan, make_process, said, specs

from gpulaunch.cluster.plan.quorum import usable_hosts
from gpulaunch.errors import StartError


def bounded(visible, line="a", gpus=4, **facts):
    return make_host(line, gpus, environment={"CUDA_VISIBLE_DEVICES": visible}, **facts)


def test_the_hosts_cuda_visible_devices_is_a_bound():
    bound = "3,GPU-1abcdef,GPU-0a"
    expected = {"a-gpu3": "3,1,0", "a-gpu1": "1,0,3", "a-gpu0": "0,3,1"}
    assert devices(make_plan(bounded(bound))) == expected
    assert devices(make_plan(bounded(bound, "a devices=GPU-3a"))) == {"a-gpu3": "3"}
    assert "does not allow GPU 2" in said(make_plan(bounded(bound, "a devices=2")))
    assert "names GPU 9" in said(make_plan(bounded("9")))
    assert list(devices(make_plan(bounded(""), nworkers=1))) == ["a-cpu0"]


def test_counts():
    def workers(line, **options):
        return devices(make_plan(make_host(line, 4), **options))

    assert workers("a workers=2", nworkers=3) == {"a-gpu0": "0,1", "a-gpu1": "1,0"}
    assert len(workers("a slots=64")) == len(workers("a\na")) == 4
    assert len(workers("a slots=2", nworkers=8)) == 2
    assert list(workers("a\na\na", arch="cpu")) == ["a-cpu0", "a-cpu1", "a-cpu2"]
    scheduler = specs(make_plan(make_host("a workers=0", 4), devices="2,3"))["scheduler"]
    assert scheduler["env"]["CUDA_VISIBLE_DEVICES"] == "2,3"
    too_many = make_plan(make_host("a workers=5", 4))
    assert "5 workers are asked for, but it has only 4" in said(too_many)


@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (4, 4), (7, 7), (16, 4), (48, 8)])
def test_cpu_workers_split_the_cores_as_dask_does(cores, workers):
    assert len(devices(make_plan(make_host(cores=cores)))) == workers


def test_a_host_without_gpus_is_never_silently_a_cpu_host():
    a, bare = make_host("a", 4), make_host("bare")
    assert "bare: has no GPU" in said(make_plan(a, bare))
    assert "bare: has no GPU" in said(make_plan(bare, arch="gpu"))
    assert "bare: has no GPU" in said(make_plan(bare, cuda_context=True))
    without = make_plan(a, devices="none", cuda_context=True)
    assert "no host gets a GPU worker" in said(without, "warning")


def test_without_dask_a_host_without_gpus_takes_the_ranks_that_its_line_asks_for():
    plan = make_plan(make_host("a", 4), make_host("bare workers=2"), dask=False)
    assert [host.placement.cpu_workers for host in plan.hosts] == [0, 2]


def test_a_master_without_gpus_runs_only_the_scheduler():
    plan = make_plan(make_host("bare"), make_host("a", 4), min_workers="90%")
    assert [len(host.workers) for host in usable_hosts(plan)] == [0, 4]
    assert "bare: has no GPU to use, so it runs only the scheduler" in said(plan, "warning")


def test_mig_slices_get_a_worker_each():
    gpus = [make_gpu("0.0"), make_gpu("0.1"), make_gpu(1)]
    slices = {"a-gpu0.0": "MIG-0.0", "a-gpu0.1": "MIG-0.1"}
    assert devices(make_plan(make_host("a", gpus))) == slices | {"a-gpu1": "GPU-1abcdef"}
    assert devices(make_plan(make_host("a devices=0", gpus))) == slices


def in_use_by(*processes, line="a", **facts):
    gpus = [make_gpu(index, processes=[each]) for index, each in enumerate(processes)]
    return make_host(line, gpus, **facts)


def test_gpus_that_others_compute_on_are_respected():
    processes = make_process("guest"), make_process("me")
    host = in_use_by(*processes)
    assert "a: GPU 0 is in use by python of guest (pid 7, 1.0 GiB)" in said(make_plan(host))
    assert "GPU 1" not in said(make_plan(host))
    assert devices(make_plan(host, devices="free")) == {"a-gpu1": "1"}
    assert len(devices(make_plan(host, devices="all"))) == 2
    assert len(devices(make_plan(in_use_by(*processes, line="a devices=0,1")))) == 2


def test_another_cluster_is_respected_but_the_one_being_replaced_is_not():
    host = in_use_by(make_process("me", cluster="first"))
    assert "GPU 0 is in use by your cluster 'first'" in said(make_plan(host))
    with pytest.raises(StartError, match="no GPU is free"):
        usable_hosts(make_plan(host, devices="free"))
    assert devices(make_plan(host, name="first")) == {"a-gpu0": "0"}


@pytest.mark.parametrize("line", ["a", "a devices=0,1"])
def test_a_reservation_keeps_workers_off_before_its_job_has_a_context(line):
    agent = make_process("guest", memory=None) | {"launched_by": "theirs"}
    host = make_host(line, [make_gpu(0, reserved_by=agent), make_gpu(1)])
    assert "GPU 0 is in use by a job of guest's cluster 'theirs'" in said(make_plan(host))
    assert len(devices(make_plan(host, devices="all"))) == 2


def test_a_cluster_without_dask_starts_beside_busy_gpus_and_says_what_jobs_wait_for():
    training, notebook = make_process("me", memory=30 * GiB), make_process("me")
    host = in_use_by(make_process("guest"), training, notebook)
    plan = make_plan(host, dask=False)
    assert not said(plan) and len(plan.hosts[0].placement.gpus) == 3
    warnings = said(plan, "warning")
    assert "GPU 0 is in use by python of guest (pid 7, 1.0 GiB), so jobs wait for it" in warnings
    assert "GPU 1 is in use" in warnings and "GPU 2" not in warnings
    assert not said(make_plan(host, dask=False, devices="all"), "warning")


def test_a_gpu_that_allows_one_process_cannot_be_shared():
    idle = make_host("a", [make_gpu(0, is_exclusive=True)])
    assert "GPU 0 is of no use to jobs while its worker" in said(make_plan(idle), "notice")
    taken = make_host("a", [make_gpu(0, is_exclusive=True, processes=[make_process("me")])])
    assert "compute mode allows only one process" in said(make_plan(taken, devices="all"))


def test_a_failed_gpu_gets_no_worker():
    gpus = [make_gpu(0, health="failed", problems=["it has ECC errors"]), make_gpu(1)]
    for line, options in [("a", {}), ("a workers=1", {}), ("a", {"devices": "all"})]:
        plan = make_plan(make_host(line, gpus), **options)
        assert devices(plan) == {"a-gpu1": "1"}
        assert "GPU 0 has failed, and is left out: it has ECC errors" in said(plan, "warning")
    assert "GPU 0 has failed: it has ECC" in said(make_plan(make_host("a devices=0,1", gpus)))
    assert "2 workers are asked for" in said(make_plan(make_host("a workers=2", gpus)))
    assert "has no GPU that works" in said(make_plan(make_host("a", gpus[:1])))
    scheduler = specs(make_plan(make_host("a workers=0", gpus), arch="gpu"))["scheduler"]
    assert scheduler["env"]["CUDA_VISIBLE_DEVICES"] == "1"


def test_a_process_whose_owner_cannot_be_seen_is_only_a_warning():
    processes = make_process(None), make_process("me")
    plan = make_plan(in_use_by(*processes))
    assert len(devices(plan)) == 2
    assert "GPU 0 is in use by a process (pid 7, 1.0 GiB), whose owner" in said(plan, "warning")
    assert list(devices(make_plan(in_use_by(*processes), devices="free"))) == ["a-gpu1"]
    scheduler = specs(make_plan(in_use_by(*processes, line="a workers=0"), arch="gpu"))["scheduler"]
    assert scheduler["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        ("absent", "has an NVIDIA card but no driver"),
        ("not-loaded", "is not loaded"),
        ("mismatch", "do not match"),
        ("hung", "driver hangs"),
        ("broken", "driver fails"),
    ],
)
def test_each_kind_of_faulty_driver_has_its_message(driver, message):
    host = make_host(driver=driver, nvidia_cards=2)
    assert message in said(make_plan(host))
    assert list(devices(make_plan(host, arch="cpu", nworkers=1))) == ["a-cpu0"]


@pytest.mark.parametrize("driver", ["absent", "not-loaded", "ok"])
def test_a_host_without_a_card_needs_no_driver(driver):
    login = make_host("login", driver=driver)
    assert list(devices(make_plan(login, nworkers=1))) == ["login-cpu0"]
    assert list(devices(make_plan(login, make_host("a", 1)))) == ["a-gpu0"]


def test_a_lost_gpu_can_be_left_out():
    gpus = [make_gpu(0, error="GPU is lost"), make_gpu(1), make_gpu(2)]
    message = said(make_plan(make_host("a", gpus)))
    assert "GPU 0 is unusable: GPU is lost" in message and "devices=1,2" in message
    visible = devices(make_plan(make_host("a devices=1,2", gpus)))
    assert visible["a-gpu2"] == "GPU-2abcdef,GPU-1abcdef"


@pytest.mark.parametrize(
    ("host", "options", "limit"),
    [
        (make_host("a", 8), {}, 8),
        (make_host("a devices=0", 8), {}, 8),
        (bounded("5", gpus=8, in_slurm=True), {}, 64),
        (bounded("2,5", gpus=8), {}, 32),
        (make_host("a workers=2"), {}, 32),
        (make_host("a", 8), {"memory_limit": "0.25"}, 16),
    ],
)
def test_host_memory_is_shared_among_the_gpus_that_may_be_used(host, options, limit):
    *_, worker = specs(make_plan(host, **options)).values()
    assert worker["keywords"]["memory_limit"] == limit * GiB


@pytest.mark.parametrize(
    ("line", "options", "count"),
    [
        ("a", {"devices": "all"}, 4),
        ("a", {"devices": "free"}, 4),
        ("a", {"devices": "1,2"}, 2),
        ("a devices=3", {}, 1),
        ("a", {"arch": "gpu"}, 4),
    ],
)
def test_gpus_that_slurm_does_not_manage_are_taken_when_asked_for(line, options, count):
    plan = make_plan(make_host(line, 4, in_slurm=True), **options)
    assert len(devices(plan)) == count and all("gpu" in name for name in devices(plan))
    assert "NVML sees 4 GPUs there, but Slurm granted none" in said(plan, "notice")


def test_gpus_that_slurm_does_not_manage_are_named_when_not_asked_for():
    plan = make_plan(make_host("a", 4, in_slurm=True), nworkers=1)
    assert list(devices(plan)) == ["a-cpu0"]
    assert "take them with --devices or --arch gpu" in said(plan, "notice")


def test_gpus_that_slurm_manages_need_its_grant():
    host = make_host("a", 4, in_slurm=True, has_gpu_gres=True)
    plan = make_plan(host, nworkers=1)
    assert list(devices(plan)) == ["a-cpu0"] and "--gpus-per-node" in said(plan, "notice")
    assert "has no GPU" in said(make_plan(host, arch="gpu"))
    beside_a_grant = make_plan(bounded("0", "b", in_slurm=True), host)
    assert "a: has no GPU that Slurm granted" in said(beside_a_grant)


def test_an_unhealthy_gpu_is_warned_of_with_the_way_round_it():
    gpus = [
        make_gpu(0, health="ok"),
        make_gpu(1, health="failed", problems=["it has ECC errors", "it is hot"]),
        make_gpu(2, health="unknown"),
        make_gpu(3, health="warning", problems=["its link is narrow"]),
    ]
    plan = make_plan(make_host("a", gpus), dask=False)
    warnings = said(plan, "warning")
    assert "GPU 1 has failed, so the queue passes over it: it has ECC errors; it is hot" in warnings
    assert "GPU 3 has a problem: its link is narrow" in warnings
    assert warnings.count("devices=0,2 ") == 2 and len(plan.hosts[0].placement.gpus) == 4
    assert not said(make_plan(make_host("a devices=0,2", gpus)), "warning")
    assert "devices=none" in said(make_plan(make_host("a devices=3", gpus)), "warning")
    beside_a_lost_one = make_plan(make_host("a", [*gpus, make_gpu(4, error="GPU is lost")]))
    assert "devices=0,2 " in said(beside_a_lost_one)


def test_a_login_takes_no_gpu_that_its_batch_job_may_lack():
    def plan(grant, environment=None, **options):
        host = make_host(gpus=4, environment=environment or {})
        return make_plan(dataclasses.replace(host, gpu_grant=grant), **options)

    assert "a login sees 4 GPUs, but the batch job has 2 on a node" in said(plan(2))
    assert len(devices(plan(4))) == 4
    assert list(devices(plan(2, devices="1,3"))) == ["a-gpu1", "a-gpu3"]
    assert list(devices(plan(1, {"CUDA_VISIBLE_DEVICES": "2"}))) == ["a-gpu2"]
