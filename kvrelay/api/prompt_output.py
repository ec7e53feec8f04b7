"""The part of a response that describes the prompt: its echo, its token ids and its logprobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvrelay.api.output_buffer import JOINED_BYTES, LOGPROB_BYTES
from kvrelay.api.request import Message, Options, Prompt
from kvrelay.api.tokenization.detokenizer import Detokenizer, TextRules
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.protocol.job import Sampled
from kvrelay.results import Chunk


@dataclass(frozen=True)
class PromptOutput:
    """What comes before each answer to one prompt."""

    tokenizer: Tokenizer
    rules: TextRules
    tokens: tuple[int, ...]
    echo: str
    has_added_bos: bool
    """Whether the tokenizer put the first token before the caller's text. The echo leaves it out."""

    def chunks(self, index: int, logprobs: Sequence[Sampled]) -> Iterator[Chunk]:
        """Yield choice `index`'s first chunks. `logprobs` is empty, or has each token after the first."""
        yield Chunk(index=index, text=self.echo, prompt_token_ids=self.tokens)
        if not logprobs:
            return
        text = Detokenizer(index, self.tokenizer, self.rules)
        if not self.has_added_bos:
            text.push_all([Sampled(self.tokens[0], logprob=0.0)])
        count = JOINED_BYTES // (LOGPROB_BYTES * (1 + len(logprobs[0].likeliest)))
        for start in range(0, len(logprobs), count):
            described, _ = text.push_all(logprobs[start : start + count])
            assert described
            yield Chunk(index=index, prompt_logprobs=described.logprobs)


def prompt_output(tokenizer: Tokenizer, prompt: Prompt, tokens: list[int], options: Options) -> PromptOutput | None:
    """Return None unless the options ask about the prompt. Call this off the event loop."""
    if not (options.echo or options.return_token_ids or options.prompt_logprobs is not None):
        return None
    content, echo = prompt.content, ""
    rules = TextRules(tokenizer, chat=isinstance(content, str), shown_tokens=tokenizer.special_tokens.keys())
    first_spelling = tokenizer.special_tokens.get(tokens[0], "")
    has_added_bos = isinstance(content, str) and not options.context and not content.startswith(first_spelling)
    if options.echo and isinstance(last := content[-1], Message):
        echo = last.content if options.continue_final_message else ""
    elif options.echo:
        text = Detokenizer(0, tokenizer, rules)
        samples = [*map(Sampled, tokens[1 if has_added_bos else 0 : -1]), Sampled(tokens[-1], "length")]
        whole, _ = text.push_all(samples)
        assert whole
        echo = whole.text
    return PromptOutput(tokenizer, rules, tuple(tokens), echo, has_added_bos)
