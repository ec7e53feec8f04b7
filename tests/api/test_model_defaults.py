"""A model's generation_config.json gives the defaults for what a request leaves out."""

import json

import pytest

from kvrelay.api.jobs import JobBuilder
from kvrelay.api.limits.length import LengthLimit
from kvrelay.api.request import Options, Prompt, Request
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ModelError
from kvrelay.settings import Settings
from tests.support import tiny
from tests.support.clusters import local_cluster
from tests.support.http import fetch


def sampling(folder, stated, setting="auto", **options):
    tiny.save(tiny.config_for("llama"), folder)
    (folder / "generation_config.json").write_text(json.dumps(stated))
    builder = JobBuilder(Settings(model="tiny", generation_config=setting), Tokenizer(folder))
    request = Request([Prompt("prompt", [1])], Options(**options))
    return builder.build(request, None, "", "", LengthLimit(100, 100))[0].job.sampling


def test_a_request_overrides_only_what_it_states(tmp_path):
    stated = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": None, "repetition_penalty": 2, "max_new_tokens": 9}
    got = sampling(tmp_path, stated, temperature=1.0, top_k=0)
    assert (got.temperature, got.top_k, got.top_p, got.min_p, got.repetition_penalty) == (1, 0, 0.9, 0, 2)
    assert (got.max_tokens, sampling(tmp_path, stated, max_tokens=20).max_tokens) == (9, 20)


def test_a_model_that_does_not_sample_is_greedy_and_its_length_shrinks_to_fit(tmp_path):
    got = sampling(tmp_path, {"do_sample": False, "temperature": 0.7, "max_new_tokens": 2048})
    assert (got.temperature, got.max_tokens) == (0, 99)


def test_a_bad_default_is_named_unless_the_file_is_ignored(tmp_path):
    with pytest.raises(
        ModelError, match=r"generation_config.json has a bad default, top_p: .*--generation-config none"
    ):
        sampling(tmp_path, {"top_p": 3})
    assert sampling(tmp_path, {"top_p": 3, "top_k": 1}, "none").top_k == 0


async def test_top_k_of_one_makes_every_protocol_greedy(tmp_path):
    tiny.save(tiny.random_model(), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    async with local_cluster(tmp_path, prefill=0) as cluster:
        client, options = cluster.client, {"max_tokens": 12, "n": 3, "seed": 1}
        greedy = (await client.generate("hi", max_tokens=12, temperature=0)).text
        assert {choice.text for choice in (await client.generate("hi", **options)).choices} == {greedy}
        _, body = await fetch(f"{cluster.url}/v1/completions", json.dumps({"prompt": "hi"} | options).encode())
        assert {choice["text"] for choice in body["choices"]} == {greedy}
        assert len({choice.text for choice in (await client.generate("hi", top_k=0, **options)).choices}) == 3
