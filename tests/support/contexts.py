"""Stores contexts, counts what workers cache of them, and runs the commands that use them."""

import asyncio

from typer.testing import CliRunner

from kvrelay.cli.app import build_app
from kvrelay.gateway.contexts.content import Version
from kvrelay.gateway.contexts.rows import new_id
from kvrelay.gateway.contexts.store import Write
from tests.support.clusters import eventually


def add_context(store, owner, content, holders, quota=10**7):
    return store.add(Write(owner, Version(new_id(), 0, content), quota, "tokens"), "", 100, holders)


async def cached_blocks(client):
    workers = (await client.status()).workers
    return sum(worker.blocks_cached + sum(tier.tokens // 16 for tier in worker.tiers) for worker in workers)


async def until_cached_blocks(client, count):
    async def reached():
        return await cached_blocks(client) == count

    await eventually(reached, f"{count} blocks were left")


def command_runner(cluster):
    """Return a function that runs a `kvrelay` command against the cluster."""

    async def run(*arguments):
        flags = [*map(str, arguments), f"--address={cluster.address}"]
        return await asyncio.to_thread(CliRunner().invoke, build_app(), flags)

    return run
