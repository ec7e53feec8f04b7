"""`kvrelay bench serve` and `compare`, against kvrelay and against servers that stream in other ways."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from kvrelay.bench.load.display import differences, print_benchmarks
from kvrelay.bench.load.driver import Driver, Run
from kvrelay.bench.load.latency import RequestResult, Slo
from kvrelay.bench.load.metrics import BenchmarkResult, parse_benchmark, summarise
from kvrelay.bench.load.processor import parse_cpuinfo
from kvrelay.bench.load.sampling import Sampling
from kvrelay.bench.load.targets import openai_target
from kvrelay.bench.load.workload import Request
from kvrelay.errors import KvrelayError
from tests.support.clusters import assert_clean, local_cluster

SMALL = ("--vocabulary=256", "--prompt-tokens=40", "--output-tokens=6", "--requests=3", "--rounds=1")


async def bench(*arguments):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "kvrelay", "bench", *map(str, arguments), **pipes
    )
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def test_both_protocols_are_measured_saved_and_compared(tiny_folder, tmp_path):
    async with local_cluster(tiny_folder) as cluster:
        for name, where in {"grpc": f"--address={cluster.address}", "http": f"--url={cluster.url}"}.items():
            flags = (where, f"--name={name}", "--scenarios=single,burst,poisson", "--rate=50", "--route=remote")
            status, out, err = await bench("serve", *flags, *SMALL, "--json")
            assert status == 0 and "3 of 3 requests (burst)" in err
            results = json.loads(out)["results"]
            assert [(r["routes"], r["cached_share"]) for r in results] == [({"remote": n}, 0) for n in (1, 3, 3)]
            assert all(0 < r["first_token_ms"]["p50"] <= r["second_token_ms"]["p50"] for r in results)
            assert "decode role, cpu, float32" in json.loads(out)["reported_settings"]["decode-0"]
            (tmp_path / name).write_text(out, "utf-16")
        await assert_clean(cluster.client)
    status, out, err = await bench("compare", tmp_path / "grpc", tmp_path / "http", "--plot", tmp_path / "p.png")
    assert (status, out.split()[:3], out.count("remote 100%")) == (0, ["single", "grpc", "http"], 6)
    assert out.count("sampling: temperature 0.7, top-p 0.9, top-k off, min-p off") == out.count("processor: ") == 2
    assert "Warning" not in err and (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "other").write_text((tmp_path / "http").read_text("utf-16").replace("40 tokens in", "41 tokens in"))
    status, out, err = await bench("compare", tmp_path / "http", tmp_path / "other")
    assert out.split()[:3] == ["single", "http", "other"] and "Warning: burst had different requests" in err


@pytest.mark.slow
async def test_a_trace_hits_the_cache_within_a_run_but_not_across_runs(tiny_folder, tmp_path):
    lines = ({"timestamp": n, "input_length": 1024, "output_length": 16, "hash_ids": [0, n]} for n in (1, 100_000))
    (trace := tmp_path / "trace").write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        flags = ("serve", f"--address={cluster.address}", f"--trace={trace}", "--vocabulary=256", "--json")
        status, _, err = await bench(*flags)
        assert status == 1 and "lower --length-scale" in err
        _, out, _ = await bench(*flags, "--length-scale=0.25", "--time-scale=0.02", "--rounds=2")
    assert json.loads(out)["results"][0]["cached_share"] == 0.25


@asynccontextmanager
async def other_server(answer, models=("m",), owner=None, props=None):
    async def complete(request):
        result = answer(await request.json())
        return result if isinstance(result, web.Response) else web.Response(text=result)

    async def list_models(_):
        return web.json_response({"data": [{"id": model, "owned_by": owner} for model in models]})

    async def show_props(_):
        return web.json_response(props)

    app = web.Application()
    app.add_routes(
        [web.post("/v1/completions", complete), web.get("/v1/models", list_models), web.get("/props", show_props)]
    )
    async with HttpServer(app) as server:
        yield str(server.make_url(""))


def event(text, finish_reason=None, **fields):
    return f"data: {json.dumps({'choices': [{'text': text, 'finish_reason': finish_reason}], **fields})}\r\n\r\n"


async def result_of(stream):
    async with other_server(lambda _: stream) as url, openai_target(url, None, None, None, None) as target:
        return (await Driver(target).replay([Request(5, 3)])).results[0]


@pytest.mark.parametrize(
    ("stream", "counts"),
    [
        (event("a") + ": ping\n\n" + event("") + event("c", "length") + "data: [DONE]\n\n", [1, 2, 3]),
        (event("a") * 3 + event("", "length", usage={"completion_tokens": 3}), [1, 2, 3]),
        (event("ab", usage={"completion_tokens": 2}) + event("c", "length", usage={"completion_tokens": 3}), [2, 3]),
        (event("ab") + event("c", "length") + 'data:{"choices": [], "usage": {"completion_tokens": 3}}', [1, 2, 3]),
    ],
)
async def test_tokens_are_counted_however_a_server_streams_them(stream, counts):
    result = await result_of(stream)
    assert (result.error, [tokens for _, tokens in result.messages]) == (None, counts)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (event("a", "stop"), "1 tokens for 3"),
        (event("a") * 3, "finish_reason"),
        (event("a") + 'data: {"error": {"message": "out of memory"}}\n', "out of memory"),
        ("data: <html>\n", "does not answer as OpenAI's API does"),
        (web.Response(status=429, text="slow down"), "429 Too Many Requests: slow down"),
    ],
)
async def test_a_broken_answer_is_a_failure_with_its_cause(stream, message):
    assert message in (await result_of(stream)).error


async def test_one_of_several_models_must_be_chosen():
    async with other_server(str, models=("a", "b")) as url:
        with pytest.raises(KvrelayError, match=r"--model: is needed.*'a', 'b'"):
            await openai_target(url, None, None, None, None).__aenter__()
        async with openai_target(f"{url}/v1/chat/completions", None, "b", None, None) as target:
            assert (target.model, target.base_url) == ("b", f"{url}/v1")


async def test_what_was_measured_is_printed_when_the_server_goes_bad():
    asked = []

    def answer(body):
        asked.append(body)
        return event("a", "length", usage={"completion_tokens": body["max_tokens"]}) if len(asked) < 3 else "gone"

    async with other_server(answer) as url:
        status, out, err = await bench("serve", f"--url={url}", *SMALL, "--json")
    assert (status, [result["scenario"] for result in json.loads(out)["results"]]) == (1, ["single"])
    assert "finish_reason" in err and "Traceback" not in err


async def test_a_peer_is_told_every_sampling_option_and_its_settings_are_recorded():
    asked = []

    def answer(body):
        asked.append(body)
        return event("a", "length", usage={"completion_tokens": body["max_tokens"]})

    props = {"total_slots": 16, "default_generation_settings": {"n_ctx": 768}, "chat_template": "..."}
    async with other_server(answer, owner="llamacpp", props=props) as url:
        flags = (f"--url={url}", "--model=unlisted", "--scenarios=single", "--top-p=0.8", "--server-settings=-np 16")
        _, out, _ = await bench("serve", *flags, *SMALL, "--json")
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 0, "min_p": 0}
    assert asked[-1].items() >= (sampling | {"repetition_penalty": 1}).items()
    assert asked[-1]["samplers"][0] == "temperature"
    saved = json.loads(out)
    assert (saved["sampling"], saved["stated_settings"]) == (sampling, "-np 16")
    assert saved["reported_settings"] == {"owned_by": "llamacpp", "total_slots": "16", "n_ctx": "768"}


@pytest.mark.parametrize(("owner", "off"), [("vllm", -1), ("sglang", -1), ("llamacpp", 0)])
def test_each_peer_is_told_that_top_k_is_off_in_the_way_that_it_accepts(owner, off):
    assert Sampling(temperature=0.7).openai_fields(owner)["top_k"] == off


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
async def test_a_peer_that_does_not_report_its_settings_can_still_be_measured(owner):
    async with other_server(str, owner=owner) as url, openai_target(url, None, None, None, None) as target:
        assert target.settings == {"owned_by": owner}


def test_runs_with_other_sampling_or_on_another_processor_are_not_comparable():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: {}\nmodel name\t: AMD EPYC\nflags\t\t: sse avx2 {}\n"
    zen_3, zen_4 = parse_cpuinfo(cpuinfo.format(1, ""), 2), parse_cpuinfo(cpuinfo.format(17, "avx512_bf16"), 2)
    assert str(zen_4) == "AMD EPYC (cpu family 25, model 17), 2 CPUs, avx2, avx512_bf16"
    unrecorded = BenchmarkResult(name="a", model="m", slo=Slo(1, 1, 1), results=())
    runs = [
        unrecorded,
        replace(unrecorded, processor=zen_3),
        replace(unrecorded, processor=zen_4, sampling=Sampling(1)),
    ]
    assert not list(differences(runs[:2]))
    assert [text.split(":")[0] for text in differences(runs)] == ["the sampling differs", "the processors differ"]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--scenarios=brust", "--scenarios"),
        ("--scenarios=trace", "--trace"),
        ("--length-scale=0.5", "--trace"),
        ("--rate=nan", "--rate"),
        ("--length-scale=1e308", "--length-scale"),
        ("--trace=any --prompt-tokens=9", "--trace"),
        ("--gap-slo=soon", "--gap-slo"),
        ("--plot=plot.txt", "--plot"),
    ],
)
async def test_a_bad_flag_is_named_before_any_request(flag, named):
    async with other_server(str) as url:
        status, _, err = await bench("serve", f"--url={url}", *flag.split())
    assert (status, err.count("\n")) == (1, 1) and err.startswith(f"kvrelay: {named}: ")


def test_metrics_come_with_the_range_of_their_rounds_and_a_saved_file_need_not_have_it(capsys):
    slo = Slo(1, 1, 1)
    rounds = [Run([RequestResult(Request(4, 2), [(seconds, 1), (2 * seconds, 2)])]) for seconds in (0.1, 0.5, 0.2)]
    benchmark = BenchmarkResult(name="a", model="m", slo=slo, results=(summarise("single", "", rounds, slo, 0),))
    saved = msgspec.to_builtins(benchmark)
    assert parse_benchmark(json.dumps(saved), "f") == benchmark
    del saved["results"][0]["spread"]
    print_benchmarks([benchmark, parse_benchmark(json.dumps(saved), "f")])
    shown = " ".join(capsys.readouterr().out.split())
    assert "200 / 200 / 200 (p50 100 to 500) 200 / 200 / 200" in shown and "tokens/s 5 (2 to 10) 5 " in shown
