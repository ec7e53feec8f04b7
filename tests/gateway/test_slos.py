"""What the SLOs change in a running cluster."""

import asyncio

import pytest

from kvrelay.routing.costs import ComputeCosts
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, assert_clean, count_prompt_tokens, eventually, local_cluster


@pytest.mark.parametrize("route", ["local", "remote"])
@pytest.mark.parametrize(("slo_s", "yields"), [(0.5, True), (5, False)])
async def test_a_prompt_that_cannot_meet_the_ttft_slo_lets_others_go_first(tiny_folder, route, slo_s, yields):
    async with local_cluster(tiny_folder, ttft_slo=slo_s) as cluster:
        for name, worker in cluster.workers.items():
            costs = ComputeCosts._make(1e-9 for _ in ComputeCosts._fields)
            worker.engine.costs = costs._replace(step_s=1e-3, token_s=1e-3, chunk_tokens=256)
            cluster.service.gateway.workers[name].costs = worker.engine.costs
        computer = cluster.workers["decode-0" if route == "local" else "prefill-0"]
        chunks, brake, batcher = count_prompt_tokens(cluster), Brake(computer), computer.engine.batcher

        def ask(length):
            options = GREEDY | {"max_tokens": 2, "route": route, "restore": "kv"}
            return asyncio.create_task(cluster.client.generate(tiny.prompt(length, length), **options))

        long = ask(900)
        await brake.held()
        short = ask(20)
        await eventually(lambda: len(batcher.waiting + batcher.admitted) == 2, "both prompts had arrived")
        brake.release()
        reasons = [(await answer).report.reason for answer in (long, short)]
        assert chunks == ([256, 20, 256, 256, 132] if yields else [256, 256, 256, 132, 20])
        assert ["others go first" in reason for reason in reasons] == [yields, False]
        await assert_clean(cluster.client)
