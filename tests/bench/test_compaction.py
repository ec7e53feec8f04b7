import argparse
from pathlib import Path

import pytest
import torch

from benchmarks.compaction import quality
from benchmarks.compaction.__main__ import main
from benchmarks.compaction.documents import Probe, make_document
from benchmarks.compaction.facts import is_right
from benchmarks.compaction.records import Quality, Results
from benchmarks.compaction.states import DocumentPool, load_model
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.kernels.batch import Span
from tests.support import tiny

CODE = Path(argparse.__file__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tiny.random_model(max_position_embeddings=4096), tmp_path_factory.mktemp("long"))


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setattr("benchmarks.compaction.states.usable_cores", lambda: [0])


def test_every_answer_is_in_the_document_and_no_quotation_has_a_plant(folder):
    tokenizer = Tokenizer(folder)
    document = make_document(tokenizer, CODE, 3000, passage=0)
    text, source = tokenizer.decode(document.tokens), CODE.read_text()
    assert len(document.tokens) == 3000
    assert all(document.probes.values())
    assert all(tokenizer.decode(probe.answer) in text for probes in document.probes.values() for probe in probes)
    assert all(tokenizer.decode(probe.answer) in source for probe in document.probes["quotations"])


def test_a_text_that_is_too_short_is_refused_by_name(folder):
    with pytest.raises(SystemExit, match=r"argparse\.py is too short"):
        make_document(Tokenizer(folder), CODE, 3000, passage=100)


def test_a_reply_is_scored_by_the_first_value_that_it_names():
    assert is_right("A Goat, in Oslo, and not a duck.", "goat")
    assert not is_right("A duck, or a goat.", "goat")
    assert not is_right("A scapegoat.", "goat")


def test_batched_probes_hit_where_greedy_decoding_does(folder):
    model, tokens = load_model(str(folder)), tiny.prompt(100, seed=0)
    probes = []
    for seed in range(30):
        text = tokens + tiny.prompt(5 + seed, seed)
        for _ in range(3):
            logits = model.forward(text, [Span(range(10), 0, len(text))], model.new_pool(10).layers, [0])
            text.append(int(logits.argmax()))
        probes.append(Probe(text[100:-3], text[-3:]))
    wrong = Probe(probes[0].prompt, [*probes[0].answer[:2], probes[0].answer[2] ^ 1])
    pool = DocumentPool(model, tokens)
    hits = torch.stack(list(quality.answer_hits(pool, pool.whole(), [*probes, wrong])))
    assert hits[:-1].float().mean() > 0.95  # Some kernel sets round differently in a batch.
    assert hits[-1].tolist() == [True, True, False]


def test_runs_resume_and_combine_into_tables_and_a_chart(folder, tmp_path, capsys):
    file, chart = tmp_path / "results.jsonl", tmp_path / "chart.png"
    for part in ("quality", "growth"):
        main([part, str(file), str(CODE), f"--model={folder}", "--tokens=2000", "--ratios=8"])
    main(["report", str(file), f"--chart={chart}"])
    whole, compacted, first_and_last, grown = Results([file]).of(Quality)
    assert compacted.state_bytes == first_and_last.state_bytes <= whole.state_bytes / 8
    assert grown.state_bytes / whole.state_bytes <= grown.largest_share < 1 / 5
    assert max(whole.scores["KL"]) == 0 < min(first_and_last.scores["KL"])
    assert "grown, 8x" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")
