"""A gateway's view of its workers does not depend on which of them answers first."""

from contextlib import AsyncExitStack, closing
from dataclasses import replace

import pytest

from kvrelay.gateway.directory import Roster
from kvrelay.gateway.registry import WorkerRegistry
from tests.support.clusters import SECRET, LocalCluster, Valve, eventually


@pytest.mark.parametrize("names", [["prefill-0", "decode-0", "decode-1"], ["decode-0", "decode-2", "decode-10"]])
async def test_the_order_and_the_links_of_workers_are_the_same_whichever_answers_first(tiny_folder, names):
    async with AsyncExitStack() as stack:
        cluster = LocalCluster(stack, tiny_folder, 256, "float32", None, None, None, {})
        workers = [await cluster.start(name) for name in names]
        valves, infos = {name: Valve() for name in names}, []
        for info in cluster.roster().workers:
            valves[info.id].allow(0)
            port = await stack.enter_async_context(valves[info.id].in_front_of(info.control_port))
            infos.append(replace(info, control_port=port))

        registry = stack.enter_context(closing(WorkerRegistry(SECRET)))
        registry.set_roster(Roster(tuple(infos), {}))
        for name in reversed(names):
            valves[name].open()
            await eventually(lambda name=name: name in registry.workers, f"{name} was attached")
        await registry.wait_until(lambda: not registry.missing())

        links = {(link.source, link.target) for worker in workers for link in worker.context.status("").links}
        assert links == {(names[0], name) for name in names[1:]}
        assert [worker.id for worker in registry.available] == names
