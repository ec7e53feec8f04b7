"""A model's vocabulary, in the form that llguidance needs to compile grammars and to compute token masks."""

from llguidance import LLTokenizer
from msgspec import Struct


class Vocabulary(Struct, frozen=True):
    tokenizer_json: str
    """The tokenizer, in the format of a tokenizer.json file."""
    size: int
    """The model's number of logits, which may exceed the tokenizer's number of tokens."""
    end_tokens: list[int]

    def load(self) -> LLTokenizer:
        """Build llguidance's token trie. That takes about a second for a large vocabulary."""
        return LLTokenizer(self.tokenizer_json, n_vocab=self.size, eos_token=self.end_tokens)
