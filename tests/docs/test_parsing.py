"""Every code block in the docs is well formed, including those that cannot run on a test machine."""

import json
import re
from importlib.util import find_spec

import pytest
import typer
import yaml

from kvrelay.cli.app import build_app
from kvrelay.settings import load_settings
from tests.docs.blocks import PAGES, ROOT, Block, blocks_of

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
# These programs have no parser that the tests can call. Only the repository's files that they name are checked.
OTHER_PROGRAMS = {"cat", "curl", "docker", "grpcurl", "gcloud", "kubectl", "openssl", "pip"}


def parse(command, name, arguments):
    """Parse the arguments as the Click command would, without calling it. Return the subcommand and its parameters."""
    if hasattr(command, "commands"):
        assert arguments[0] in command.commands, f"{name} has no command {arguments[0]}"
        return parse(command.commands[arguments[0]], f"{name} {arguments[0]}", arguments[1:])
    return name, command.make_context(name, list(arguments)).params


def check_command(program, *arguments):
    for argument in arguments:
        if argument.startswith(("deploy/", "docs/")) and argument.endswith((".py", ".yaml", ".sh", "Dockerfile")):
            assert (ROOT / argument).exists(), f"{argument} is not in the repository"
    if program == "kvrelay":
        name, flags = parse(typer.main.get_command(build_app()), program, arguments)
        if name == "kvrelay serve":
            load_settings(
                {flag: value for flag, value in flags.items() if value not in (None, ()) and flag != "config"}
            )
    elif program == "ray":
        from ray.scripts.scripts import cli

        parse(cli, program, arguments)
    elif program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert {argument for argument in arguments if "=" not in argument} <= set(targets)
    elif program == "python":
        assert find_spec(arguments[1]) if arguments[0] == "-m" else (ROOT / arguments[0]).exists()
    else:
        assert program in OTHER_PROGRAMS, f"the tests do not know the program {program}"


def check_block(block):
    if block.language == "sh":
        for command in block.commands():
            check_command(*command)
    elif block.language == "python":
        compile(block.code, str(block), "exec")
    elif block.language == "json":
        json.loads(block.code)
    elif block.language == "yaml":
        yaml.safe_load(block.code)
    else:
        assert block.language in ("", "text", "mermaid"), f"the tests do not know the language {block.language}"
        assert not re.match(r"(kvrelay|curl|python|make|ray|import) ", block.code), "the block must name its language"


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_parses(block):
    check_block(block)


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("sh", 'name=$(kvrelay context create a.txt \\\n  --colour "dark red")', "No such option.*--colour"),
        ("sh", "kvrelay serve MODEL --host-cache plenty", "host_cache"),
        ("sh", "kvrelay context burn", "no command burn"),
        ("sh", "true && frobnicate", "do not know the program"),
        ("sh", "kubectl apply --filename deploy/gone.yaml", "not in the repository"),
        ("bash", "kvrelay status", "do not know the language"),
        ("", "kvrelay status", "must name its language"),
    ],
)
def test_a_wrong_block_is_noticed(language, code, complaint):
    with pytest.raises(Exception, match=complaint):
        check_block(Block(PAGES[0], 1, language, code))


def test_each_example_program_is_run_by_a_block():
    shown = "".join(block.code for block in BLOCKS if block.runs)
    assert [file.name for file in ROOT.glob("docs/examples/*.py") if f"docs/examples/{file.name}" not in shown] == []
