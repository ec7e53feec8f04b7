"""A model's vocabulary, in the form that llguidance needs to compile grammars and to compute token masks.

llguidance is imported only once there is a grammar, because the GPU check must run on machines without it.
"""

import json
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

LONGEST_TOKEN_BYTES = 1000
"""llguidance's trie cannot hold a token that is much longer than this."""


class Vocabulary(Struct, frozen=True):
    tokenizer_json: str
    """The tokenizer, in the format of a tokenizer.json file."""
    size: int
    """The larger of the model's number of logits and the tokenizer's number of tokens."""
    end_tokens: list[int]

    @classmethod
    def of(cls, backend: Any, size: int, end_tokens: list[int]) -> Self:
        """Describe a `tokenizers.Tokenizer`. An overlong added token becomes a special one, which no text matches."""
        described: str = backend.to_str()
        added = backend.get_added_tokens_decoder()
        if overlong := {index for index, token in added.items() if len(token.content.encode()) > LONGEST_TOKEN_BYTES}:
            edited = json.loads(described)
            for token in edited["added_tokens"]:
                if token["id"] in overlong:
                    token |= {"content": f"<overlong-{token['id']}>", "special": True}
            described = json.dumps(edited)
        return cls(described, max(size, backend.get_vocab_size()), end_tokens)

    def load(self) -> "LLTokenizer":
        """Build llguidance's token trie. That holds the GIL, for up to a second with a large vocabulary."""
        from llguidance import LLTokenizer

        return LLTokenizer(self.tokenizer_json, n_vocab=self.size, eos_token=self.end_tokens or None)


def new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """Compile a grammar, and compute its first mask, which can take as long. On failure the matcher has an error."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)  # A verbose error would quote the grammar and the answer.
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher
