import asyncio

from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.clusters import SPLIT, Brake, assert_clean, eventually, local_cluster
from tests.support.http import exchange

HISTOGRAMS = ("first_token", "token_gap", "queue", "prefill", "restore")


async def scrape(cluster):
    _, _, text = await exchange(f"{cluster.url}/metrics")
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(s.name.removeprefix("kvrelay_"), *sorted(s.labels.values())): s.value for s in samples}


async def test_metrics_agree_with_the_reports(tiny_folder):
    prompt = tiny.prompt(65, "metrics")
    async with local_cluster(tiny_folder) as cluster:
        first = await cluster.client.generate(prompt, max_tokens=10, **SPLIT)
        second = await cluster.client.generate(prompt * 2, max_tokens=10, **SPLIT | {"restore": "hidden"})
        seen = await scrape(cluster)
        assert [seen[f"{name}_seconds_count",] for name in HISTOGRAMS] == [2, 18, 2, 2, 2]
        assert seen["prediction_error_ratio_count",] == seen["requests_total", "finished"] == 2
        assert seen["state_bytes_total", "kv"] + seen["state_bytes_total", "hidden"] == sum(
            answer.report.wire_bytes for answer in (first, second)
        )
        assert seen["state_bytes_total", "hidden"] > 0 and seen["link_bytes_per_second", "decode-0", "prefill-0"] > 0
        for way in ("resident", "kv", "hidden", "computed"):
            assert seen["state_tokens_total", way] == sum(getattr(a.report.tokens, way) for a in (first, second))
        assert [seen["tokens_total", "anonymous", kind] for kind in ("prompt", "cached", "completion")] == [195, 64, 20]
        assert seen["kv_cache_demand_ratio", "decode", "decode-0"] == 0

        brake = Brake(cluster.workers["decode-0"], 2)
        request = asyncio.create_task(cluster.client.generate(prompt, max_tokens=10, **SPLIT))
        await brake.held()
        seen = await scrape(cluster)
        assert seen["requests_in_flight",] == seen["ready",] == 1
        assert len(prompt) <= seen["kv_cache_demand_ratio", "decode", "decode-0"] * 4096 < len(prompt) + 10
        cluster.workers["decode-0"].close()
        brake.release()
        await request
        await assert_clean(cluster.client)
        seen = await scrape(cluster)
        assert seen["recoveries_total", "lost"] == seen["worker", "dead", "decode", "decode-0"] == 1
        assert seen["ready",] == 0 and ("kv_cache_demand_ratio", "decode", "decode-0") not in seen


async def test_the_backlog_counts_the_prompts_that_wait_on_a_worker(tiny_folder):
    async with local_cluster(tiny_folder) as cluster:
        brake = Brake(cluster.workers["prefill-0"])
        prompts = [tiny.prompt(200, seed) for seed in range(2)]
        answers = asyncio.gather(*(cluster.client.generate(prompt, max_tokens=2, **SPLIT) for prompt in prompts))

        async def has_backlog():
            return (await scrape(cluster))["backlog_seconds", "prefill", "prefill-0"] > 0

        await eventually(has_backlog, "the second prompt was waiting")
        brake.release()
        await answers
        assert (await scrape(cluster))["backlog_seconds", "prefill", "prefill-0"] == 0
