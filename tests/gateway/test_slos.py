"""What the SLOs change in a running cluster."""

import asyncio

import pytest

from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, assert_clean, count_prompt_tokens, eventually, local_cluster
from tests.support.engines import fix_costs


@pytest.mark.parametrize("route", ["local", "remote"])
@pytest.mark.parametrize(("slo_s", "yields"), [(0.5, True), (5, False)])
async def test_a_prompt_that_cannot_meet_the_ttft_slo_lets_others_go_first(tiny_folder, route, slo_s, yields):
    async with local_cluster(tiny_folder, ttft_slo=slo_s) as cluster:
        for name, worker in cluster.workers.items():
            fix_costs(
                worker.engine, step_s=1e-3, token_s=1e-3, pair_s=1e-9, stream_s=1e-9, context_s=1e-9, project_s=1e-9
            )
            cluster.service.gateway.workers[name].costs = worker.engine.scheduler.costs
        computer = cluster.workers["decode-0" if route == "local" else "prefill-0"]
        chunks, brake, scheduler = count_prompt_tokens(cluster), Brake(computer), computer.engine.scheduler

        def ask(length):
            options = GREEDY | {"max_tokens": 2, "route": route, "restore": "kv"}
            return asyncio.create_task(cluster.client.generate(tiny.prompt(length, length), **options))

        long = ask(900)
        await brake.held()
        short = ask(20)
        await eventually(lambda: len(scheduler.sequences) == 2, "both prompts had arrived")
        brake.release()
        reasons = [(await answer).report.reason for answer in (long, short)]
        assert chunks == ([256, 20, 256, 256, 132] if yields else [256, 256, 256, 132, 20])
        assert ["others go first" in reason for reason in reasons] == [yields, False]
        await assert_clean(cluster.client)
