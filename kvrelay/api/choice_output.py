"""Turns one choice's tokens into chunks: it detokenizes them, and splits off reasoning and tool calls."""

from kvrelay.api.jobs import PreparedPrompt
from kvrelay.api.output_buffer import join_chunks
from kvrelay.api.tokenization.detokenizer import Detokenizer
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.protocol.job import Sampled
from kvrelay.results import Chunk


class ChoiceOutput:
    def __init__(self, index: int, prompt: PreparedPrompt, tokenizer: Tokenizer, generates: bool) -> None:
        """Unless `generates` is set, the choice drops the one token that its prefill samples."""
        self._index = index
        self._generates = generates
        self.reasoning_tokens = 0
        """The count of tokens up to the last one that added to the reasoning."""
        self._token_count = 0
        self._text = Detokenizer(index, tokenizer, prompt.text_rules, len(prompt.output.echo) if prompt.output else 0)
        self._parser = prompt.new_parser() if prompt.new_parser else None

    def push(self, samples: list[Sampled]) -> tuple[Chunk | None, int]:
        """Return the chunk that can now be sent, and how many samples were used. Those after a stop string are not."""
        if not self._generates:
            return Chunk(index=self._index, finish_reason="length"), 0
        if not self._parser:
            return self._text.push_all(samples)
        chunks, taken = [], 0
        # The parser gets a token at a time, so that the count of reasoning tokens does not depend on their arrival.
        for sampled in samples:
            taken += 1
            chunk, _ = self._text.push_all([sampled])
            if chunk is None:
                continue
            chunks.append(parsed := self._parser.push(chunk))
            if parsed.reasoning:
                self.reasoning_tokens = self._token_count + taken
            if parsed.finish_reason:
                break
        self._token_count += taken
        return join_chunks(chunks) if chunks else None, taken
