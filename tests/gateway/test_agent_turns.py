"""An agent's next turn reuses the KV cache of the last turn's answer, which only its decode worker has."""

from kvrelay.cache.keys import BLOCK_TOKENS as B
from tests.support import tiny
from tests.support.clusters import GREEDY, count_prompt_tokens, local_cluster
from tests.support.engines import fix_costs, reference

ANSWER, RESULT = 2 * B + 5, B + 7


async def test_each_turn_after_a_hand_off_computes_only_its_new_tokens(multi_head_folder):
    async with local_cluster(multi_head_folder, prefill=2, decode=2) as cluster:
        for name, worker in cluster.workers.items():
            fix_costs(worker.engine, token_s=0.1, project_s=0.1)  # A tiny model computes faster than any link copies.
            cluster.service.gateway.workers[name].costs = worker.engine.scheduler.costs
        computed, history, reusable = count_prompt_tokens(cluster), tiny.prompt(10 * B, "system"), 0
        for turn, route in enumerate(["remote", "remote", "auto", "remote", "remote", "auto"]):
            computed.clear()
            answer = await cluster.client.generate(history, max_tokens=ANSWER, route=route, **GREEDY)
            assert (sum(computed), answer.usage.cached_tokens) == (len(history) - reusable, reusable)
            asked, reusable = history, (len(history) + ANSWER - 1) // B * B
            history = [*history, *answer.choices[0].token_ids, *tiny.prompt(RESULT, turn)]
        assert answer.choices[0].token_ids == reference(multi_head_folder, asked, max_tokens=ANSWER)
