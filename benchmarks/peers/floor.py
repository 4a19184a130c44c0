"""The least a launcher can do: log in, import distributed once per host, fork.

No TLS, checks, logs or supervision. floor.py WORKERS_PER_HOST HOST...
"""

import asyncio
import shlex
import sys

import asyncssh

ON_EACH_HOST = """
import asyncio, gc, os, sys
from distributed import Scheduler, Worker

master, here, each, total = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])

async def work():
    worker = await Worker(f"tcp://{master}:8786", nthreads=1, dashboard=False)
    await worker.finished()

async def schedule():
    scheduler = await Scheduler(host=master, port=8786, dashboard=False)
    while len(scheduler.workers) < total:
        await asyncio.sleep(0.01)
    print("ready", flush=True)
    await scheduler.finished()

gc.freeze()
for role in [schedule] * (here == master) + [work] * each:
    if os.fork() == 0:
        asyncio.run(role())
        os._exit(0)
os.wait()
"""


async def launch(host, hosts, each):
    words = [sys.executable, "-c", ON_EACH_HOST, hosts[0], host, each, int(each) * len(hosts)]
    async with asyncssh.connect(host) as connection:
        command = shlex.join(map(str, words))
        process = await connection.create_process(command, stderr=asyncssh.DEVNULL)
        async for line in process.stdout:
            print(line, end="", flush=True)


async def main(each, *hosts):
    await asyncio.gather(*(launch(host, hosts, each) for host in hosts))


asyncio.run(main(*sys.argv[1:]))
