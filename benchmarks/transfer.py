"""`put`, `get` and `--sync-env` beside `cat | ssh` and `tar | ssh`, and `exec` in two projects.

It needs root. The link between the test hosts has no limit, so this measures the processors.
"""

import argparse
import os
import shutil
import sys

from measuring import Samples, lab, make_room, timed

from bare_hosts import write_files  # isort: skip

PUT, GET, EXEC = "To the host (s)", "From the host (s)", "`exec -- true`, nothing changed (s)"
ENVIRONMENT = "This environment to two hosts (s)"
TIMEOUT = 1800


def one_file(driver, host, mebibytes, samples):
    home = driver.controller.home
    with open(home / "large", "wb") as file:
        for _ in range(mebibytes):
            file.write(os.urandom(2**20))

    def measure(table, row, *command):
        make_room(mebibytes)
        samples.add(table, row, timed(*command, timeout=TIMEOUT))

    shell = driver.controller.run, "sh", "-c"
    measure(PUT, "`cat \\| ssh`", *shell, "cat large | ssh a 'cat > large'")
    measure(GET, "`cat \\| ssh`", *shell, "ssh a cat large > back")
    for path in (host.home / "large", home / "back"):
        path.unlink()
    os.utime(home / "large")  # So that its digest is not known yet.
    measure(PUT, "`put`", driver.gpulaunch, "put", "large")
    measure(GET, "`get`", driver.gpulaunch, "get", "large", "--to=fetched")
    shutil.rmtree(home / "fetched")
    (host.home / "large").unlink()


def environment(driver, hosts, samples):
    """Without bytecode, which gpulaunch does not send. Its time includes starting a cluster."""
    size = int(driver.controller.run("du", "-sm", sys.prefix).stdout.split()[0])
    names = [host.name for host in hosts]
    copy = (
        f"tar -c --exclude=__pycache__ -C {sys.prefix} . | ssh $host tar -x --one-top-level=.cache"
    )
    script = f"for host; do {copy} & done; wait"
    start = "start", f"--hosts={','.join(names)}", "--no-dask", "--arch=cpu", "--sync-env"
    ways = {
        "`tar \\| ssh`": (driver.controller.run, "sh", "-c", script, "sh", *names),
        "`start --sync-env`": (driver.gpulaunch, *start),
    }
    for row, command in ways.items():
        make_room(len(hosts) * size)
        seconds = timed(*command, env={"VIRTUAL_ENV": sys.prefix}, timeout=TIMEOUT)
        samples.add(ENVIRONMENT, row, seconds)
        driver.gpulaunch("stop", check=False)
        for computer in (driver.controller, *hosts):
            shutil.rmtree(computer.home / ".cache", ignore_errors=True)


def project(driver, count, runs, samples):
    folder = driver.controller.home / f"project-{count}"
    write_files(folder, {f"package_{n // 100}/m_{n}.py": f"# {n}\n" for n in range(count)})
    for arguments in (["init", "-q"], ["add", "."]):
        driver.controller.run("git", *arguments, cwd=folder)
    driver.gpulaunch("start", "--hosts=a", "--no-dask", "--sync-dir=.", "--replace", cwd=folder)
    for run in range(runs + 1):
        seconds = timed(driver.gpulaunch, "exec", "--", "true", cwd=folder)
        if run:  # The first makes a copy of the code.
            samples.add(EXEC, f"{count:,} files", seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=3072)
    parser.add_argument("--files", type=int, nargs="*", default=[2000, 20000])
    parser.add_argument("--environment", action="store_true", help="send the one that runs this")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with Samples() as samples, lab.Lab() as driver:
        host = driver.host("a", gpus=1)
        if arguments.environment:
            hosts = driver.hosts("b", "c")
            for each in hosts:  # Or they would use this very environment in place.
                each.run("mount", "-t", "tmpfs", "empty", sys.prefix)
            for _ in range(arguments.runs):
                environment(driver, hosts, samples)
        if arguments.mebibytes:
            driver.gpulaunch("start", "--hosts=a", "--no-dask", "--arch=cpu")
            for _ in range(arguments.runs):
                one_file(driver, host, arguments.mebibytes, samples)
        for count in arguments.files:
            project(driver, count, arguments.runs, samples)


if __name__ == "__main__":
    main()
