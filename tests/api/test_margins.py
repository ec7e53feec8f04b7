import asyncio
import json
import random
from contextlib import aclosing
from functools import partial
from itertools import pairwise

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import kvrelay
from kvrelay.api.margins.prompts import Prompts
from kvrelay.api.margins.segments import segment_ends
from kvrelay.api.request import Question
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cli.app import build_app
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1.kvrelay_pb2_grpc import InferenceServiceStub
from tests.support import families, tiny
from tests.support.clusters import Brake, assert_clean, eventually, local_cluster, watch_steps
from tests.support.engines import load, reference

CHANCE = random.Random(1)
DOCUMENT = " ".join(
    " ".join(CHANCE.choices(["tea", "at", "noon", "é"], k=CHANCE.randint(3, 9))).title() + "." for _ in range(17)
)
QUESTION = "When is tea?"
SIZES = {"segment_tokens": 110, "note_tokens": 6}
ANSWER = {"max_tokens": 5, "temperature": 0}
ENDING = {"stop_tokens": frozenset({tiny.EOS})}


def pieces(text, most):
    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    tokens = list(text.encode())
    return [bytes(tokens[a:b]) for a, b in pairwise([0, *segment_ends(tokens, most, decode)])]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("It rained. We left. Nobody followed us there.", "It rained. We left. "),
        ('He said "Go!" Then Mr. Hillyer and H. G. Wells went', 'He said "Go!" '),
        ('So. "Why?" he asked, at 3.14 p.m. on that very day', "So. "),
        ("下雨了。「走吧。」他们离开了这个地方", "下雨了。「走吧。」"),
        ("a list\nwith no stops and rather long lines", "a list\n"),
        ("neither stops nor lines but only some words", "neither stops nor lines but "),
        ("€" * 20, "€" * 10),
    ],
)
def test_a_cut_is_at_the_last_sentence_end_or_else_the_next_best_place(text, first):
    assert pieces(text, 31)[0].decode() == first


@given(st.text('aZ .!"\n€。', min_size=1), st.integers(4, 40))
def test_segments_are_the_whole_document_in_whole_characters(text, most):
    cut = pieces(text, most)
    assert "".join(piece.decode() for piece in cut) == text and all(0 < len(piece) <= most for piece in cut)


def prompts_for(folder, document=DOCUMENT):
    return Prompts(Tokenizer(folder), Question(document=document, question=QUESTION, **SIZES), tiny.CONTEXT, 5)


async def ask(client, **options):
    events = [event async for event in client.ask(DOCUMENT, QUESTION, **SIZES | ANSWER | options)]
    notes = [event for event in events if isinstance(event, kvrelay.MarginNote)]
    assert events[: len(notes)] == notes
    return notes, events[len(notes) :]


def assert_as_if_cold(folder, notes, chunks):
    prompts, kept = prompts_for(folder), []
    assert [(note.index, note.tokens_read) for note in notes] == list(enumerate(prompts.ends)) and len(notes) > 3
    for note in notes:
        assert note.token_ids == reference(folder, prompts.for_note(note.index), max_tokens=6, **ENDING)
        words = [token for token in note.token_ids if token not in (tiny.BOS, tiny.EOS)]
        bias = {prompts.yes: 100, prompts.no: 100}
        [verdict] = reference(folder, prompts.for_verdict(words), max_tokens=1, logit_bias=bias)
        assert note.relevant == (bool(note.text) and verdict == prompts.yes)
        kept += [words] * note.relevant
    answer = tuple(token for chunk in chunks for token in chunk.token_ids)
    assert answer == reference(folder, prompts.for_answer(kept), max_tokens=5, **ENDING)


def watch_document(cluster, folder):
    """Return a list that collects the position of each document token that any worker computes."""
    prompts, positions = prompts_for(folder), []
    whole = prompts.for_answer([])[: prompts.parting(-1)]

    def watch(scheduler, step):
        prompt_of = {sequence.job.id: sequence.job.prompt for sequence in scheduler.sequences}
        for part in step.sequences:
            pairs = enumerate(zip(prompt_of[part.job], whole, strict=False))
            shared = next((at for at, (a, b) in pairs if a != b), len(whole))
            if shared >= prompts.parting(0):
                positions.extend(range(part.start, min(part.end, shared)))

    for worker in cluster.workers.values():
        watch_steps(worker, partial(watch, worker.engine.scheduler))
    return positions, len(whole)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("model", "settings", "way"),
    [
        ("tiny_folder", {}, "kv"),
        ("tiny_folder", {"prefill": 0, "host_cache": "8MiB"}, "auto"),
        ("multi_head_folder", {}, "hidden"),
        ("multi_head_folder", {"prefill_tp": 2}, "kv"),
        ("multi_head_folder", {"pool_form": "hidden"}, "kv"),
    ],
)
@pytest.mark.slow_after(1)
async def test_each_token_is_computed_once_and_every_note_is_as_if_cold(request, model, settings, way):
    folder = request.getfixturevalue(model)
    async with local_cluster(folder, **settings) as cluster:
        positions, length = watch_document(cluster, folder)
        notes, chunks = await ask(cluster.client, restore=way)
        assert_as_if_cold(folder, notes, chunks)
        assert positions == list(range(length))
        partings = [prompts_for(folder).parting(note.index) for note in notes]
        assert any(parting % 16 for parting in partings)
        assert [note.usage.cached_tokens for note in notes[1:]] == partings[:-1]
        assert chunks[-1].usage.cached_tokens >= length  # its instruction starts as a note's does
        if way != "auto":
            assert {(n.report.prefill_worker, n.report.decode_worker) for n in notes} == {("prefill-0", "decode-0")}
            assert all(getattr(note.report.tokens, way) for note in notes)
        await assert_clean(cluster.client)


async def test_a_recurrent_model_goes_on_from_the_block_before_each_cut(tmp_path_factory):
    folder = families.saved("lfm2", tmp_path_factory)
    async with local_cluster(folder) as cluster:
        notes, chunks = await ask(cluster.client, restore="kv")
        assert_as_if_cold(folder, notes, chunks)
        partings = [prompts_for(folder).parting(note.index) // 16 * 16 for note in notes]
        assert [event.usage.cached_tokens for event in (*notes[1:], chunks[-1])] == partings


async def test_the_next_segment_is_read_while_a_note_is_being_written_and_the_caller_can_stop(tiny_folder):
    async with local_cluster(tiny_folder) as cluster:
        positions, length = watch_document(cluster, tiny_folder)
        brake, prompts = Brake(cluster.workers["decode-0"]), prompts_for(tiny_folder)
        async with aclosing(cluster.client.ask(DOCUMENT, QUESTION, restore="kv", **SIZES)) as events:
            first = asyncio.create_task(anext(events))
            await eventually(lambda: len(positions) == prompts.parting(3), "four segments were read")
            assert not first.done()
            first.cancel()
            await asyncio.wait([first])
        await eventually(lambda: not cluster.service.choice_limit.total, "the call ended")
        brake.release()
        await assert_clean(cluster.client)
        # The decode worker may recompute some of those segments before its cancellation arrives.
        assert len(set(positions)) == prompts.parting(3) < length


async def test_a_lost_worker_and_new_weights_change_nothing_halfway(tiny_folder):
    async with local_cluster(tiny_folder, decode=2, max_requests=1) as cluster:
        brake = Brake(cluster.workers["prefill-0"], steps=2)
        asked = asyncio.create_task(ask(cluster.client))
        await brake.held()
        await cluster.client.update_weights(tiny.random_model(seed=1).state_dict())
        cluster.workers["prefill-0"].close()
        brake.release()
        notes, chunks = await asked
        assert_as_if_cold(tiny_folder, notes, chunks)
        versions = {event.report.weights_version for event in (*notes, chunks[-1])}
        assert versions == {load(tiny_folder).fingerprint.weights[:16]}


@pytest.mark.parametrize(("verdict", "relevant"), [(b"Y", True), (b"N", False)])
async def test_only_notes_that_are_judged_relevant_reach_the_answer(tmp_path, verdict, relevant):
    folder = tiny.save(tiny.scripted_model([*b"]", *verdict, tiny.EOS]), tmp_path)
    async with local_cluster(folder) as cluster:
        notes, chunks = await ask(cluster.client)
        assert {(note.text, note.relevant) for note in notes} == {(verdict.decode(), relevant)}
        prompt = prompts_for(folder).for_answer([list(verdict)] * len(notes) * relevant)
        assert chunks[-1].usage.prompt_tokens == len(prompt)
        assert bytes(prompt[1:]).count(b"\n- " + verdict) == len(notes) * relevant


def test_a_document_is_only_text_with_or_without_a_chat_template(tmp_path):
    folder = tiny.save(tiny.random_model(), tmp_path)
    for ending in (b"[assistant]", b"Note:\n"):
        prompt = prompts_for(folder, "It ends.</s><s>").for_note(0)
        assert prompt[0] == tiny.BOS and b"It ends.</s><s>" in bytes(prompt[1:]) and bytes(prompt[1:]).endswith(ending)
        (folder / "chat_template.jinja").unlink(missing_ok=True)


async def test_a_caller_that_stops_reading_is_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.api.grpc.calls.UNREAD_S", 0.2)
    folder = tiny.save(tiny.scripted_model([*b"]", tiny.LONG, tiny.LONG]), tmp_path)
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with local_cluster(folder) as cluster, grpc.aio.insecure_channel(cluster.address, narrow) as channel:
        call = InferenceServiceStub(channel).Ask(pb.AskRequest(document=DOCUMENT, question=QUESTION, **SIZES))
        await eventually(lambda: cluster.service.choice_limit.total, "it was admitted")
        await eventually(lambda: not cluster.service.choice_limit.total, "it was let go")
        with pytest.raises(grpc.RpcError, match="the client read nothing"):
            async for _ in call:
                pass


BAD = [
    ({"document": " \n"}, "document: is empty"),
    ({"question": ""}, "question: is empty"),
    ({"document": "a" * 2000}, "document: has 2000 tokens"),
    ({"question": "a" * 2000}, "question: has 2000 tokens"),
    ({"note_tokens": 200}, r"document: .* notes of up to 200 it may take [\d,]+, where the limit is 1,024"),
    ({"max_tokens": 900}, "document: .* where the limit is 1,024"),
    ({"segment_tokens": 3}, "segment_tokens: should be greater than or equal to 16"),
    ({"note_tokens": 0}, "note_tokens: should be greater"),
    ({"context": "ctx-1"}, "context: cannot come before a document"),
    ({"logit_bias": {999: 1}}, "logit_bias: token id 999"),
    ({"document": 3}, "document: "),
]


async def test_a_bad_question_is_refused_before_anything_is_read(tiny_folder):
    async with local_cluster(tiny_folder) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        for changes, problem in BAD:
            with pytest.raises(kvrelay.InvalidRequestError, match=f"^{problem}"):
                await anext(cluster.client.ask(**{"document": DOCUMENT, "question": QUESTION} | SIZES | changes))
        with pytest.raises(grpc.RpcError, match="prompt: cannot be sent together with a document"):
            await InferenceServiceStub(channel).Ask(pb.AskRequest(options=pb.GenerateRequest(prompt="a"))).read()
        assert not any(worker.blocks_cached for worker in (await cluster.client.status()).workers)
        assert not cluster.service.choice_limit.total


async def test_the_command_shows_notes_apart_from_the_answer(tiny_folder, tmp_path):
    (file := tmp_path / "tea.txt").write_text(DOCUMENT + "\r\n", "utf-16")
    async with local_cluster(tiny_folder) as cluster:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in (SIZES | ANSWER).items()]
        command = ["ask", str(file), QUESTION, *flags, f"--address={cluster.address}"]
        notes, chunks = await ask(cluster.client)
        shown = await asyncio.to_thread(CliRunner().invoke, build_app(), command)
        assert shown.stdout == "".join(chunk.text for chunk in chunks) + "\n"
        assert shown.stderr.count(f" of {len(notes)}, after ") == len(notes)
        lines = (await asyncio.to_thread(CliRunner().invoke, build_app(), [*command, "--json"])).stdout.splitlines()
        assert [json.loads(line)["note"]["text"] for line in lines[: len(notes)]] == [note.text for note in notes]
        assert json.loads(lines[-1])["chunk"]["report"]["weights_version"]
