"""`kvrelay generate` and `kvrelay batch` send the structured options, and lose no reasoning or tool call."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from kvrelay import Chunk, InvalidRequestError, ToolCall
from kvrelay.cli.app import build_app
from kvrelay.cli.batch_lines import Line
from kvrelay.cli.batch_results import Results
from kvrelay.cli.printer import AnswerPrinter
from tests.support.clusters import local_cluster

PARAMETERS = {
    "type": "object",
    "properties": {"on": {"const": True}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOLS = json.dumps([{"type": "function", "function": {"name": "switch", "parameters": PARAMETERS}}])


def run(*arguments, **options):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False, **options)


def test_reasoning_shows_at_once_on_standard_error_and_each_call_starts_a_line(capsys):
    printer = AnswerPrinter()
    printer.print(Chunk(reasoning="Hm"))
    assert capsys.readouterr() == ("", "Hm")
    printer.print(Chunk(reasoning=".", text="Looking."))
    printer.print(Chunk(tool_calls=(ToolCall(id="1", name="find", arguments='{"a"'),)))
    printer.print(Chunk(tool_calls=(ToolCall(arguments=": 1}"), ToolCall(index=1, id="2", name="go", arguments="{}"))))
    assert capsys.readouterr() == ('Looking.\nfind {"a": 1}\ngo {}', ".\n\n")


def test_a_plain_lines_row_has_the_reasoning(tmp_path):
    choice = {"message": {"content": "", "reasoning": "Hm."}, "finish_reason": "length"}
    body = {"choices": [choice], "kvrelay": {"weights_version": "v", "request_id": "r"}}
    with (output := tmp_path / "out").open("wb") as file:
        Results(file, output, False).add(Line(1, "line-1", prompt="hi"), body)
    assert json.loads(output.read_text()).items() >= {"text": "", "reasoning": "Hm."}.items()


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--tools={}", "--tools: should be a JSON list"),
        ("--structured-outputs=yes", "--structured-outputs: should be JSON"),
        ("--chat-template-kwargs=@absent.json", "cannot read absent.json"),
    ],
)
def test_a_bad_json_flag_is_named(flag, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        run("generate", "hi", flag, "--address=127.0.0.1:0")


async def test_generate_chat_and_batch_send_grammars_and_tools(tiny_folder, tmp_path):
    (tools := tmp_path / "tools.json").write_text(TOOLS)
    (prompts := tmp_path / "in.txt").write_text("hi\n")
    calling = ["--chat", f"--tools=@{tools}", "--tool-choice=required", "--max-tokens=300", "--seed=1", "--priority=-1"]
    async with local_cluster(tiny_folder, prefill=0) as cluster:

        async def output(*arguments, **options):
            return (await asyncio.to_thread(run, *arguments, f"--address={cluster.address}", **options)).stdout

        choosing = ['--structured-outputs={"choice": ["yes"]}', "--cache-salt=s"]
        assert await output("generate", "hi", *choosing) == "yes\n"
        assert await output("chat", *choosing, input="a\nb\n") == "yes\nyes\n"
        assert (await output("generate", "hi", *calling)).startswith("switch {")
        await output("batch", prompts, *calling)
    row = json.loads((tmp_path / "in.txt.results.jsonl").read_text())
    assert row["text"] == "" and json.loads(row["tool_calls"][0]["function"]["arguments"]) == {"on": True}
