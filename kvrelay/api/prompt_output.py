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

    def chunks(self, index: int, logprobs: Sequence[Sampled]) -> Iterator[Chunk]:
        """Yield choice `index`'s first chunks. `logprobs` is empty, or has each token after the first."""
        yield Chunk(index=index, text=self.echo, prompt_token_ids=self.tokens)
        if not logprobs:
            return
        text = Detokenizer(index, self.tokenizer, self.rules)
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
    shown = set(tokenizer.special_tokens)
    if is_text := isinstance(prompt.content, str):
        # The echo leaves out the special tokens that the tokenizer added, such as BOS.
        shown = set(tokenizer.special_among(tokenizer.special_spellings.findall(prompt.content)))
    rules = TextRules(tokenizer, chat=is_text, shown_tokens=shown)
    last, echo = prompt.content[-1], ""
    if options.echo and isinstance(last, Message):
        echo = last.content if options.continue_final_message else ""
    elif options.echo:
        whole, _ = Detokenizer(0, tokenizer, rules).push_all(
            [*map(Sampled, tokens[:-1]), Sampled(tokens[-1], "length")]
        )
        assert whole
        echo = whole.text
    return PromptOutput(tokenizer, rules, tuple(tokens), echo)
