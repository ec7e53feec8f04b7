"""lm-evaluation-harness, unmodified, scores a task through /v1/completions as it does with transformers."""

import asyncio

import pytest
import torch

from tests.support import tiny
from tests.support.clusters import local_cluster

pytestmark = pytest.mark.slow

QUESTIONS = [
    ("Which animal purrs?", [" the cat", " the heron", " a goldfish"], 0),
    ("What melts in the sun?", [" granite", " ice", " a spoon of steel"], 1),
    ("How many legs has a tripod?", [" 2", " 4", " 3"], 2),
    ("Où est la tour Eiffel ?", [" à Paris", " 東京", " in Lima"], 0),
    ("What follows Monday?", [" Sunday", " Tuesday", " March"], 1),
    ("Which is a fruit?", [" a nail", " slate", " a plum"], 2),
]


def documents():
    """Each question comes again with the model's two likeliest letters as choices, so that some choices are greedy."""
    model = tiny.random_model()
    for question, choices, answer in QUESTIONS:
        text = f"Answer the question with one of the choices.\nQuestion: {question}\nAnswer:"
        with torch.no_grad():
            logits = model(torch.tensor([[tiny.BOS, *text.encode()]])).logits[0, -1]
        letters = sorted(range(ord("!"), ord("~")), key=lambda token: logits[token])[-2:]
        yield {"text": text, "choices": choices, "answer": answer}
        yield {"text": text, "choices": list(map(chr, letters)), "answer": 1}


def score(back_end, **arguments):
    """Return each choice's loglikelihood, whether each choice is greedy, and the task's accuracies."""
    # The harness imports pandas and pyarrow, which the runs that leave out slow tests need not load.
    import datasets
    import lm_eval
    from lm_eval.api.registry import get_model
    from lm_eval.api.task import ConfigurableTask

    rows = datasets.Dataset.from_list(list(documents()))
    config = {
        "task": "quiz",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=rows),  # `load_dataset` would use the network.
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "target_delimiter": "",
        "num_fewshot": 0,
        "metric_list": [{"metric": name, "aggregation": "mean"} for name in ("acc", "acc_norm")],
    }
    model = get_model(back_end)(add_bos_token=True, **arguments)
    results = lm_eval.evaluate(model, {"quiz": ConfigurableTask(config=config)}, bootstrap_iters=0)
    samples = sorted(results["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    loglikelihoods, greedy = zip(*(pair for sample in samples for pair in sample["filtered_resps"]), strict=True)
    return loglikelihoods, greedy, [results["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")]


async def test_local_completions_scores_a_multiple_choice_task_as_the_hf_back_end_does(tiny_folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    loglikelihoods, greedy, accuracies = score("hf", pretrained=str(tiny_folder), dtype="float32", device="cpu")
    assert len(set(loglikelihoods)) == 5 * len(QUESTIONS) and set(greedy) == {True, False}
    assert all(0 < accuracy < 1 for accuracy in accuracies)

    async with local_cluster(tiny_folder) as cluster:
        server = {"model": "tiny", "base_url": f"{cluster.url}/v1/completions", "tokenizer": str(tiny_folder)}
        # The second run finds every prompt in the prefix cache.
        for traffic in ({}, {"batch_size": 5, "num_concurrent": 3}):
            served = await asyncio.to_thread(score, "local-completions", max_retries=1, **server, **traffic)
            assert served == (pytest.approx(loglikelihoods, abs=1e-3), greedy, accuracies)
