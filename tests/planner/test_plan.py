"""`kvrelay plan`, as a user runs it."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kvrelay.bench.load.traces import parse_trace
from kvrelay.cli.app import build_app
from kvrelay.errors import KvrelayError
from kvrelay.models.shape import find_shape
from kvrelay.planner.comparison import recommend
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.search import best_result
from kvrelay.planner.simulator.traffic import paged
from kvrelay.planner.summary import summarize_comparison
from kvrelay.planner.worker_profile import HardwareOptions, from_presets
from kvrelay.routing.views import SLOs
from tests.support import tiny
from tests.support.clusters import local_cluster, tokens


def plan(*arguments):
    result = CliRunner().invoke(build_app(), ["plan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture
def trace(tmp_path):
    lines = (
        {"timestamp": 500 * n, "input_length": 1500, "output_length": 40, "hash_ids": [0, 1 + n % 5, 100 + n]}
        for n in range(60)
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize(("tflops", "published"), [(8 * 989, 19e9), (8 * 312, 6e9)])
@pytest.mark.parametrize("devices", [[], ["--devices-per-worker=8"]])
def test_the_break_even_of_llama_3_70b_is_near_the_mooncake_papers(tflops, published, devices):
    answer = plan("llama-3-70b", f"--tflops={tflops}", "--prompt-tokens=8192", *devices, "--json")
    assert answer["break_even_bytes_per_s"] == pytest.approx(published, rel=0.15)


def test_at_the_break_even_loading_ties_with_recomputing_and_auto_beats_both():
    rate = plan("llama-3-8b", "--json")["break_even_bytes_per_s"]
    links = plan("llama-3-8b", f"--link={rate:.0f}B/s", "--json")["links"]
    [seconds] = (link["seconds"] for link in links if link["source"] == "as given")
    assert seconds["kv"] == pytest.approx(seconds["recompute"], rel=0.01) and seconds["auto"] < 0.6 * seconds["kv"]
    assert all(link["seconds"]["auto"] <= min(link["seconds"].values()) for link in links)


def test_memory_holds_what_the_weights_leave():
    answer = plan("llama-3-8b", "--memory=36.06GB", "--prompt-tokens=1000", "--json")
    assert answer["requests_in_memory"] == int(0.8 * 20e9 / 131_072 / 1000)
    assert [plan("deepseek-v3", f"--gpu={gpu}", "--json")["devices_per_worker"] for gpu in ("A100", "h200")] == [32, 16]


def test_devices_beyond_the_heads_hold_copies_of_the_kv_cache():
    one, four = (plan("deepseek-v3", f"--devices-per-worker={n}", "--memory=2TB", "--json") for n in (1, 4))
    assert four["pool_tokens"] == one["pool_tokens"] // 4


def test_a_replicated_kv_cache_crosses_a_link_once(trace):
    flags = ("deepseek-v3", "--gpu=h200", "--link=400Gbit", "--json")
    answer = plan(*flags, f"--trace={trace}", "--devices=32", "--time-scale=1", "--requests=1")
    size, links = 8192 * answer["bytes_per_token"]["kv"], {link["name"]: link for link in answer["links"]}
    network, drive = (links[name]["seconds"] for name in ("a 400 Gbit/s network", "an NVMe drive"))
    assert (answer["kv_copies"], answer["held_kv_copies"]) == (1, 16)
    assert network["kv"] == pytest.approx(5e-4 + size / 50e9)
    assert drive["kv"] == pytest.approx(size / 7.45e9, rel=0.02)
    assert answer["break_even_bytes_per_s"] == pytest.approx(size / answer["recompute_s"])
    assert f"ready {network['recompute'] / network['auto']:.1f}x sooner" in " ".join(answer["summary"])
    [shipped] = (row["outcome"] for row in answer["simulation"]["policies"] if row["policy"] == "always-transfer")
    assert shipped["wire_bytes"] == pytest.approx(1500 * answer["bytes_per_token"]["kv"], rel=0.05)


def test_a_goodput_comes_with_its_spread_and_the_tail_is_shown(tmp_path):
    lengths = [7000 if n == 30 else 200 + 37 * (n % 11) for n in range(60)]
    rows = (f"{n / 10},{length},20" for n, length in enumerate(lengths))
    (trace := tmp_path / "t.csv").write_text("\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *rows]))
    flags = ("llama-3-8b", f"--trace={trace}", "--devices=1", "--ttft-slo=50ms")
    [row] = plan(*flags, "--json")["simulation"]["policies"]
    low, high = row["spread"]
    assert low <= row["goodput"] < high and high > 1.03 * low
    shown = plan(*flags)
    assert f"{row['goodput']:.3g} ({low:.3g} to {high:.3g})" in shown
    assert "TTFT p50, p90, p99" in shown and "The slowest 1% of requests then have a TTFT of" in shown


@pytest.mark.parametrize(("spread", "pays"), [((10.6, 12), True), ((10.2, 12), None)])
def test_a_lead_within_the_spread_is_no_finding(trace, spread, pays):
    profile = from_presets(find_shape("llama-3-8b"), HardwareOptions(), 8192)
    traffic = paged(parse_trace(trace.read_text(), "trace", 5))
    cluster = Cluster(worker=profile.prices, workers=2, prefill=0, slos=SLOs(5, 0.05))
    colocated = best_result(traffic, replace(cluster, policy="colocated"), range(1), 1)
    disaggregated = best_result(traffic, cluster, range(1, 2), 1)
    results = {
        "kvrelay": replace(disaggregated, goodput=11, spread=spread),
        "colocated": replace(colocated, goodput=10, spread=(9.5, 10.5)),
    }
    comparison = recommend(traffic, cluster, results)
    assert (comparison.splitting_pays, comparison.prefill) == (pays, 1 if pays else 0)
    assert ("too close to tell" in " ".join(summarize_comparison(comparison, profile))) == (pays is None)


def test_the_advice_names_the_degree_and_is_withheld_for_too_short_a_trace(trace):
    flags = ("llama-3-70b", f"--trace={trace}", "--devices=8")
    assert "--prefill 0 --decode 2 --decode-tp 4 " in plan(*flags, "--time-scale=1")
    answer = plan(*flags, "--requests=3", "--json")
    assert answer["simulation"]["splitting_pays"] is None and "too short to tell" in answer["summary"][-1]


def test_the_summary_says_which_form_is_worth_shipping():
    assert "never worth shipping" in plan("llama-3-70b")
    assert "Hidden states are 48% of that size" in plan("llama-2-7b")


def test_a_recurrent_models_transfer_does_not_grow_with_the_prompt(tmp_path):
    tiny.config_for("mamba", hidden_size=2048).save_pretrained(tmp_path)
    short, long = (plan(tmp_path, f"--prompt-tokens={n}", "--json")["links"][0]["seconds"] for n in (64, 1024))
    assert short["kv"] == long["kv"] > 0 and long["recompute"] > short["recompute"]
    assert "is a snapshot" in plan(tmp_path, f"--plot={tmp_path}/p.png")


def test_it_imports_no_torch_even_to_simulate_and_draw(trace, tmp_path):
    arguments = ["plan", "llama-3-8b", f"--trace={trace}", "--devices=2", "--time-scale=1", f"--plot={tmp_path}/p.png"]
    script = (
        "import sys; from kvrelay.cli.app import build_app\n"
        f"build_app()({arguments}, standalone_mode=False)\n"
        f"build_app()({[*arguments, '--link=1Gbit,2Gbit', '--requests=5']}, standalone_mode=False)\n"
        "sys.exit(sorted({'torch', 'transformers', 'ray'} & sys.modules.keys()) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "policy (simulated)" in done.stdout and "In simulation, disaggregation does not pay" in done.stdout
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_simulation_compares_four_policies_on_whole_workers(trace):
    flags = ("--devices=12", "--prefill=1", "--ttft-slo=400ms", "--pool-tokens=1000000000000", "--json")
    simulation = plan("llama-3-70b", f"--trace={trace}", *flags)["simulation"]
    assert simulation["simulated"] is True and simulation["workers"] == 3
    rows = {row["policy"]: row for row in simulation["policies"]}
    assert [(name, row["prefill"]) for name, row in rows.items()] == [
        *(("kvrelay", 1), ("colocated", 0), ("always-transfer", 1), ("threshold", 1))
    ]
    assert all(row["goodput"] > 0 and row["outcome"]["slo_share"] >= 0.9 for row in rows.values())
    assert rows["always-transfer"]["outcome"]["routes"] == {"remote": 60}


@pytest.mark.slow
def test_searches_in_processes_of_their_own_find_the_same(trace, monkeypatch):
    arguments = ("llama-3-8b", f"--trace={trace}", "--devices=2", "--ttft-slo=200ms", "--requests=20", "--json")
    alone = plan(*arguments)
    monkeypatch.setattr("kvrelay.planner.processes.MIN_REQUESTS_FOR_PROCESSES", 0)
    assert plan(*arguments) == alone


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--devices=1", "--ttft-slo=0.5s"], "with no prefill worker"),
        (["--devices=2", "--ttft-slo=1ms"], "missed even by a nearly idle cluster"),
        (["--devices=2", "--pool-tokens=1024"], "60 requests would not fit"),
        (["--devices=2", "--ttft-slo=1h", "--tpot-slo=1h"], "too short to tell"),
        (["--devices=2", "--length-scale=8", "--time-scale=1"], "takes 8,192 tokens, and is modelled as if"),
    ],
)
def test_an_answer_that_is_no_plain_ratio_says_why(trace, flags, words):
    assert words in plan("llama-3-8b", f"--trace={trace}", *flags)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--tflops=nan"], "--tflops: should be"),
        (["--link=100"], "--link: '100' should be a rate"),
        (["--link=0Gbit"], "--link: '0Gbit' is too small"),
        (["--link=100Gbit,"], "--link: '' should be a rate"),
        (["--link=100Gbit", "--link=12.5GB/s"], "--link: names 100 Gbit/s twice"),
        (["--link=" + ",".join(f"{n}Gbit" for n in range(1, 8))], "--link: takes at most 6 rates"),
        (["--devices-per-host=8"], "--devices-per-host: needs --link-per"),
        (["--link-per=host", "--devices-per-host=6"], "6 should be a multiple or a divisor of a worker's 4"),
        (["--trace=TRACE", "--devices=8", "--link=1Gbit,2Gbit", "--link-per=gpu"], "a cluster of one host"),
        (["--memory=80GB"], "--memory: the weights take 141 GB, and a worker has 80 GB"),
        (["--devices-per-worker=1"], "--devices-per-worker: the weights take"),
        (["--devices=8"], "--devices: needs --trace"),
        (["--trace=TRACE"], "--devices: is needed"),
        (["--trace=TRACE", "--devices=6"], "6 is no multiple of a worker's 4"),
        (["--trace=TRACE", "--devices=8", "--prefill=2"], "leaves none of the 2 workers"),
        (["--trace=TRACE", "--devices=8", "--requests=1"], "at one instant"),
        (["--trace=TRACE", "--devices=8", "--tpot-slo=0"], "--tpot-slo: '0' is too small"),
        (["--trace=absent", "--devices=8"], "cannot read absent"),
        (["--address=127.0.0.1:1", "--gpu=h100"], "--gpu: is for presets"),
        (["--plot=plan.txt"], "--plot: plan.txt should be"),
    ],
)
def test_a_bad_flag_is_named(trace, flags, problem):
    with pytest.raises(KvrelayError, match=problem):
        plan("llama-3-70b", *(flag.replace("TRACE", str(trace)) for flag in flags))


def test_an_unknown_model_is_told_the_built_in_shapes():
    with pytest.raises(KvrelayError, match=r"not a folder.*built-in shapes are llama-2-7b"):
        plan("no such model")


async def test_a_running_cluster_gives_its_own_costs_pool_and_link(tiny_folder, trace):
    async with local_cluster(tiny_folder, pool_tokens=2048) as cluster:
        await tokens(cluster.client, tiny.prompt(300, 0), max_tokens=8, route="remote")
        status = await cluster.client.status()
        flags = (f"--address={cluster.address}", f"--trace={trace}", "--time-scale=1", "--length-scale=0.25", "--json")
        answer = await asyncio.to_thread(plan, tiny_folder, "--prompt-tokens=256", *flags)
    prefill, decode = (worker.calibration for worker in status.workers)
    step_s = max(prefill.step_s, decode.step_s)
    assert answer["recompute_s"] == pytest.approx(step_s + 256 * (prefill.token_s + 128 * prefill.pair_s))
    assert decode.batch_factors[-1] == pytest.approx(decode.batch_factors[0]) and decode.batch_factors[0] != 1
    assert (answer["calibrated"], answer["requests_in_memory"], answer["simulation"]["workers"]) == (True, 8, 2)
    assert [link["name"] for link in answer["links"] if link["source"] == "measured"] == ["the cluster's tcp"]
    assert "measured with tiny" in answer["caveats"][0]
