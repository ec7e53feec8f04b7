"""Batches, from the Python client and from files."""

import asyncio
import json

import pytest

from kvrelay import InvalidRequestError
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, assert_clean, count_prompt_tokens, eventually, local_cluster, tokens
from tests.support.contexts import command_runner
from tests.support.engines import reference

LINES = "Où est-ce?\nsecond\u2028half\n\n  \nthird\n"
FLAGS = ("--max-tokens=3", "--temperature=0")


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, max_requests=8) as cluster:
        yield cluster


@pytest.fixture
def kvrelay(cluster):
    return command_runner(cluster)


def rows(path):
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["line"])


async def test_a_shared_prefix_is_computed_once_and_a_bad_prompt_fails_alone(cluster, tiny_folder):
    prompts = [tiny.prompt(320, "prefix") + tiny.prompt(100, n) for n in range(40)]
    computed = count_prompt_tokens(cluster)
    batch = cluster.client.generate_batch([*prompts, [-1]], max_tokens=3, restore="kv", **GREEDY)
    *good, bad = sorted([result async for result in batch], key=lambda result: result.index)
    assert sum(computed) == 320 + 40 * 100
    assert [r.completion.choices[0].token_ids for r in good] == [
        reference(tiny_folder, p, max_tokens=3) for p in prompts
    ]
    assert isinstance(bad.error, InvalidRequestError) and bad.error.field == "token_ids"
    await assert_clean(cluster.client)


@pytest.mark.parametrize("pool_tokens", [4096, 1024])
async def test_an_interactive_request_overtakes_a_batch_and_takes_its_blocks_if_need_be(tiny_folder, pool_tokens):
    async with local_cluster(tiny_folder, prefill=0, pool_tokens=pool_tokens) as cluster:
        worker, prompts, order = cluster.workers["decode-0"], [tiny.prompt(900, n) for n in range(4)], []
        brake, computed = Brake(worker), count_prompt_tokens(cluster)

        async def run_batch():
            async for result in cluster.client.generate_batch(prompts, max_tokens=4, **GREEDY):
                order.append(result.index)
                assert result.completion.choices[0].token_ids == reference(
                    tiny_folder, prompts[result.index], max_tokens=4
                )

        batch = asyncio.create_task(run_batch())
        await brake.held()
        scheduler = worker.engine.scheduler
        await eventually(lambda: len(scheduler.waiting) == 3, "the batch was queued")
        urgent = asyncio.create_task(tokens(cluster.client, tiny.prompt(250, "urgent"), max_tokens=1))
        await eventually(lambda: len(scheduler.sequences) == 5, "the request arrived")
        brake.release()
        await asyncio.gather(urgent, batch)
        assert computed[:2] == [256, 250] and len(order) == 4


async def test_a_batchs_reservations_leave_room_while_their_prefill_worker_is_busy(tiny_folder):
    async with local_cluster(tiny_folder, pool_tokens=1024) as cluster:
        brake, decode = Brake(cluster.workers["prefill-0"]), cluster.workers["decode-0"].engine.scheduler
        batch = cluster.client.generate_batch([tiny.prompt(200, n) for n in range(6)], max_tokens=2, route="remote")
        first = asyncio.ensure_future(anext(batch))
        await eventually(lambda: len(decode.sequences) == 6, "the batch was queued")
        assert (
            await cluster.client.generate(tiny.prompt(300, "urgent"), max_tokens=1, route="local", timeout=20)
        ).report.route == "local"
        brake.release()
        assert len([await first] + [result async for result in batch]) == 6


async def test_hanging_up_ends_a_batch(cluster):
    batch = cluster.client.generate_batch([[n] for n in range(200)], max_tokens=50, **GREEDY)
    await anext(batch)
    await batch.aclose()
    await assert_clean(cluster.client)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
async def test_files_as_editors_save_them_give_the_same_results(kvrelay, tmp_path, encoding):
    (clean := tmp_path / "clean.txt").write_text(LINES, "utf-8")
    (saved := tmp_path / "saved.txt").write_text(LINES + "\n \n", encoding, newline="\r\n")
    found = []
    for file in (clean, saved):
        made = json.loads((await kvrelay("context", "create", file, "--json")).stdout)
        assert (await kvrelay("batch", file, f"--context={made['id']}", *FLAGS)).exit_code == 0
        answers = [(row["line"], row["prompt"], row["text"]) for row in rows(tmp_path / f"{file.name}.results.jsonl")]
        found.append((made["tokens"], answers))
    assert found[0] == found[1] and [line for line, *_ in found[0][1]] == [1, 2, 5]


async def test_bad_lines_of_jsonl_are_named_and_once_mended_are_all_that_is_run(kvrelay, cluster, tmp_path):
    def line(name, url="/v1/completions", **body):
        return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}).encode()

    file, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    good = [
        line("a", prompt="x"),
        line("b", "/v1/chat/completions", messages=[{"role": "user", "content": "y"}], max_tokens=1),
    ]
    bad = [
        b"{oops",
        b"[1]",
        line("a", prompt="z"),
        line("c", "/v1/embeddings"),
        line("d", prompt="x", tools=[1]),
        b'"caf\xe9"',
        b"a\0b",
    ]
    file.write_bytes(b"\n".join([good[0], *bad, b"\xef\xbb\xbf" + good[1]]))
    done = await kvrelay("batch", file, "-o", output, *FLAGS)
    assert done.exit_code == 1
    for number, cause in enumerate(
        ["is not JSON", "should be an object", "custom_id: line 1", "url", "tools", "is not UTF-8", "is not JSON"], 2
    ):
        assert f"line {number}: {cause}" in done.stderr
    first, *_, last = rows(output)
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in (first, last)] == [3, 1]

    file.write_bytes(b"\n".join([*good, line("d", prompt="x")]))
    assert "1 answered, 2 already there, 0 failed" in (await kvrelay("batch", file, "-o", output, *FLAGS)).stderr
    assert sorted(row["custom_id"] for row in rows(output)) == ["a", "b", "d"]


async def test_it_resumes_from_a_file_cut_anywhere_and_never_overwrites_other_results(kvrelay, tmp_path):
    (file := tmp_path / "in.txt").write_text("é\nb\nc\n", "utf-8")
    command = ("batch", file, "--chat", "-o", output := tmp_path / "out")
    await kvrelay(*command, *FLAGS)
    whole, texts = output.read_bytes(), [row["text"] for row in rows(output)]
    for length in (0, 5, whole.index("é".encode()) + 1, whole.index(b"\n"), len(whole) - 9):
        output.write_bytes(whole[:length] + bytes(length // 100))
        assert (await kvrelay(*command, *FLAGS)).exit_code == 0
        assert [row["text"] for row in rows(output)] == texts
    before = output.read_bytes()
    for refused in (await kvrelay(*command, "--max-tokens=4"), await kvrelay("batch", file, "-o", file)):
        assert "name another --output" in str(refused.exception)
    assert (output.read_bytes(), file.read_text("utf-8")) == (before, "é\nb\nc\n")


async def test_an_answer_cut_at_its_limit_says_so(kvrelay, tmp_path):
    cut = await kvrelay("generate", "x", "--ignore-eos", *FLAGS)
    stopped = await kvrelay("generate", "x", f"--stop={cut.stdout[0]}", *FLAGS)
    assert "cut short" in cut.stderr and "cut short" not in cut.stdout
    assert stopped.exit_code == 0 and "cut short" not in stopped.stderr
    (file := tmp_path / "in.txt").write_text("x\n")
    done = await kvrelay("batch", file, "-o", tmp_path / "out", "--ignore-eos", *FLAGS)
    assert "1 of the answers were cut short" in done.stderr and rows(tmp_path / "out")[0]["finish_reason"] == "length"


async def test_a_resume_after_an_update_of_the_weights_is_refused(kvrelay, cluster, later, tmp_path):
    (file := tmp_path / "in.txt").write_text("a\n")
    assert (await kvrelay("batch", file, *FLAGS)).exit_code == 0
    update = await cluster.client.update_weights(later[0])
    file.write_text("a\nb\n")
    assert f"the server has {update.weights_version}" in str((await kvrelay("batch", file, *FLAGS)).exception)
