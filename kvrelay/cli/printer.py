"""Prints a streamed answer. Its text and tool calls go to standard output, and the rest to standard error."""

from kvrelay.results import Chunk, Report, Usage
from kvrelay.terminal import show


class AnswerPrinter:
    def __init__(self) -> None:
        self._in_reasoning = False
        self._in_line = False
        """Whether standard output has a line that is not yet ended."""

    def print(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            show(chunk.reasoning, end="", dim=True, err=True)
            self._in_reasoning = True
        if self._in_reasoning and (chunk.text or chunk.tool_calls or chunk.finish_reason):
            show("\n", err=True)
            self._in_reasoning = False
        self._write(chunk.text)
        for call in chunk.tool_calls:
            if call.name:
                self._write(f"\n{call.name} " if self._in_line else f"{call.name} ")
            self._write(call.arguments)
        if chunk.report:
            show()
        if chunk.finish_reason == "length":
            show("The answer was cut short at its length limit, which --max-tokens sets within the context.", err=True)
        if chunk.report and chunk.usage:
            show(_describe(chunk.report, chunk.usage), dim=True, err=True)

    def _write(self, text: str) -> None:
        if text:
            show(text, end="")
            self._in_line = not text.endswith("\n")


def _describe_loss(exact_from_token: int | None) -> str:
    return "no, the answer ended on lossy KV cache" if exact_from_token is None else f"from token {exact_from_token}"


def _describe(report: Report, usage: Usage) -> str:
    tokens, ms, expected = report.tokens, report.ms, report.predicted_ms
    drafts = report.speculation
    path = dict.fromkeys(filter(None, (*report.prefill_workers, report.decode_worker)))
    lines = {
        "route": f"{report.route}: {report.reason}",
        "transfer": report.transport and f"{report.wire_bytes:,} bytes over {report.transport}, {' to '.join(path)}",
        "tokens": f"{usage.prompt_tokens} in ({tokens.resident} resident, {tokens.kv} as KV cache, "
        f"{tokens.hidden} as hidden states, {tokens.computed} computed), {usage.completion_tokens} out",
        "loaded": ", ".join(f"{count} tokens from {tier}" for tier, count in vars(report.loaded).items() if count),
        "exact": report.exact_from_token != 0 and _describe_loss(report.exact_from_token),
        "drafts": drafts.drafted and f"{drafts.accepted} of {drafts.drafted} tokens accepted",
        "ms": f"queue {ms.queue:.1f}, prefill {ms.prefill:.1f}, restore {ms.restore:.1f}, decode {ms.decode:.1f}",
        "weights": report.weights_version,
        "adapter": report.adapter and f"{report.adapter}, version {report.adapter_version}",
        "expected": f"queue {expected.queue:.1f}, prefill {expected.prefill:.1f}, restore {expected.restore:.1f}",
    }
    return "\n" + "\n".join(f"  {name:<9}{line}" for name, line in lines.items() if line)
