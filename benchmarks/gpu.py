"""Time to a worker with a CUDA context and a 4 GB RMM pool, through SSH, on a real card."""

import argparse
import json
import subprocess
import time

from measuring import Samples, lab, peer, timed, wait_for_ready

TABLE = "To a worker with a 4 GB pool (s)"


def sshcluster(machine):
    (host,) = json.loads(machine.gpulaunch("hosts", "--hosts", machine.ssh_host, "--json").stdout)[
        "hosts"
    ]
    keywords = {
        "connect_options": {
            "port": host["port"],
            "client_keys": [str(machine.home / ".ssh/id_ed25519")],
            "known_hosts": str(machine.home / ".ssh/known_hosts"),
        },
        "scheduler_options": {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"},
        "worker_class": "dask_cuda.CUDAWorker",
        "worker_options": {"rmm_pool_size": "4GB", "rmm_allocator_external_lib_list": ["cupy"]},
    }
    begun = time.perf_counter()
    command = peer("sshcluster", 1, json.dumps(keywords), host["host"])
    process = machine.popen(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    wait_for_ready(process, timeout=60)
    seconds = time.perf_counter() - begun
    process.stdin.close()
    process.wait(60)
    for leftover in machine.processes():
        leftover.kill()
    lab.wait_until(lambda: not machine.processes(), "SSHCluster's processes to end")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    samples = Samples()
    with lab.Machine(real_gpus=True) as machine:
        hostfile = machine.hostfile(f"{machine.ssh_host} devices=0\n")
        for _ in range(parser.parse_args().rounds):
            seconds = timed(machine.gpulaunch, "start", hostfile, "--rmm-pool-size", "4GB")
            samples.add(TABLE, "gpulaunch", seconds)
            machine.gpulaunch("stop")
            samples.add(TABLE, "`SSHCluster` with `CUDAWorker`", sshcluster(machine))
    samples.print()


if __name__ == "__main__":
    main()
