"""Plans, constrains and parses answers with real chat templates, without running a model."""

import json
import random
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from llguidance import LLMatcher

from kvrelay.api.formats.plan import AnswerPlanner
from kvrelay.api.request import Message, Prompt, check_options
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.results import Chunk
from tests.support import real_templates

QUESTION = {"role": "user", "content": "What now?"}
LIMIT = 1 << 20


@dataclass(frozen=True)
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    """Each call's name and arguments."""
    finish_reason: str = "stop"

    @property
    def decoded_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Models(dict):
    """Maps a family's name to its `Model`, which is made on first use."""

    def __init__(self, folder):
        self._folder = folder

    def __missing__(self, family):
        self[family] = Model(real_templates.save(family, self._folder / str(len(self))))
        return self[family]


class Model:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.planner = AnswerPlanner(self.tokenizer)

    @cached_property
    def vocabulary(self):
        return self.tokenizer.vocabulary.load()

    def encode(self, messages, **options):
        prompt = Prompt("messages", [Message.model_validate(message) for message in messages])
        return self.tokenizer.encode(prompt, LIMIT, options=check_options(options))

    def ask(self, messages=(QUESTION,), **options):
        prompt = self.encode(messages, **options)
        return Asked(self, prompt, self.planner.plan(check_options(options), prompt, is_chat=True))


class Asked:
    """The plan for one prompt's answer."""

    def __init__(self, model, prompt, plan):
        self.prompt = prompt
        self.plan = plan
        self._model = model
        self._tokenizer = model.tokenizer
        self.ends = plan.stop_tokens | model.tokenizer.end_tokens
        self._closing = {*self.ends, *model.tokenizer.control_tokens, *b'"}]'}

    def stream(self, pieces, finish_reason="stop"):
        parser = self.plan.new_parser() if self.plan.new_parser else None
        chunks = [Chunk(text=piece) for piece in pieces[:-1]] + [Chunk(text=pieces[-1], finish_reason=finish_reason)]
        return list(map(parser.push, chunks)) if parser else chunks

    def parse(self, text, cuts=(), finish_reason="stop"):
        edges = [0, *sorted(cuts), len(text)]
        chunks = self.stream([text[start:end] for start, end in pairwise(edges)], finish_reason)
        calls = []
        for part in (part for chunk in chunks for part in chunk.tool_calls):
            is_first = part.index == len(calls)
            assert bool(part.name) == bool(part.id) == is_first
            calls += [(part.name, "")] * is_first
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
        text, reasoning = ("".join(getattr(chunk, field) for chunk in chunks) for field in ("text", "reasoning"))
        return Parsed(text, reasoning, tuple(calls), chunks[-1].finish_reason)

    def parse_any_cut(self, text, finish_reason="stop"):
        """Parse the text whole and one character at a time, which must give the same."""
        whole = self.parse(text, finish_reason=finish_reason)
        assert self.parse(text, range(len(text) + 1), finish_reason) == whole
        return whole

    def accepts(self, text):
        """Return whether the grammar allows the text, followed by each token that may end an answer."""
        tokens = self._tokenizer.encode(Prompt("prompt", text), LIMIT, add_bos=False) if text else []
        matcher = self._matcher()
        for token in tokens:
            if token not in _allowed(matcher):
                return False
            matcher.consume_token(token)
        return self.ends <= set(_allowed(matcher))

    def random_answer(self, seed, max_tokens=1500):
        """Return the text of a random walk through the grammar's masks, or None if the walk did not end."""
        chance, matcher, tokens = random.Random(seed), self._matcher(), []
        spelt = self._tokenizer.token_bytes
        while len(tokens) < max_tokens:
            allowed = _allowed(matcher)
            assert allowed and not matcher.is_error(), (matcher.get_error(), self._tokenizer.decode(tokens))
            # Without a taste for what closes things, a walk would hardly leave a string or a lexeme of free text.
            closing = [token for token in allowed if token in self._closing]
            token = chance.choice(closing if closing and chance.random() < 0.6 else allowed)
            if token in self.ends:
                hidden = self._tokenizer.special_tokens.keys() - self.plan.shown_tokens
                return b"".join(spelt[token] for token in tokens if token not in hidden).decode()
            step = [token, *self._closing_tag(matcher, token, chance)]
            assert matcher.consume_tokens(step)
            tokens += step
        return None

    def _closing_tag(self, matcher, token, chance):
        """Return the tokens of a tag that may follow `token`, now and then. A walk would never spell one by chance."""
        tag = chance.choice(["\n</parameter>\n", "</think>", "<tool_call>", "<function=", "", ""])
        tokens = self._tokenizer.encode(Prompt("prompt", tag), LIMIT, add_bos=False) if tag else []
        return tokens if tokens and matcher.validate_tokens([token, *tokens]) == len(tokens) + 1 else []

    def _matcher(self):
        return LLMatcher(self._model.vocabulary, self.plan.grammar, log_level=0)


def _allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")).tolist()
