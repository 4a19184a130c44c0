"""The least a command that asks every host can do: bare_ssh.py HOST..."""

import asyncio
import sys

import asyncssh


async def run_true(host):
    async with asyncssh.connect(host) as connection:
        await connection.run("true", check=True)


async def main():
    await asyncio.gather(*map(run_true, sys.argv[1:]))


asyncio.run(main())
