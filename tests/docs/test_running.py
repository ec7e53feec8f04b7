"""Each page's examples run in order, as a reader would type them, against one real server on a tiny model."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from kvrelay.bench.server import SMALL_MODEL, running_server
from kvrelay.connecting import DEFAULT_ADDRESS
from tests.docs.blocks import BASH, PAGES, ROOT, blocks_of
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.texts import PASSAGE

pytestmark = pytest.mark.slow

POSITIONS = 8192
TYPED = "Hello\n"
# The Python blocks on these pages are fragments, and the text around them introduces these names.
PREAMBLES = {
    "updates.md": f"""import kvrelay, transformers
client, prompt = kvrelay.Client(), "Once upon a time"
model = transformers.AutoModelForCausalLM.from_pretrained({SMALL_MODEL!r})
""",
}
# Besides succeeding, these pages' examples must print something that matches.
PRINTED = {
    "README.md": r'"object": ?"chat\.completion"',
    "lora.md": r"sql \w{16}",
    "margins.md": r"\[100%\]",
    "updates.md": r"Step 4: loss .* weights \w{16} say",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The reader's working folder. The tiny model lies in it under the hub name that the docs use."""
    home = tmp_path_factory.mktemp("reader")
    for seed, name in enumerate([SMALL_MODEL, "checkpoint-500"]):
        tiny.save(tiny.random_model(seed=seed, max_position_embeddings=POSITIONS), home / name)
    save_adapter(tiny.random_model(), home / "sql-adapter")
    (home / "docs").symlink_to(ROOT / "docs")
    (home / "chapter.txt").write_text(PASSAGE)
    rows = [{"timestamp": 200 * n, "input_length": 600, "output_length": 20, "hash_ids": [0, n + 1]} for n in range(40)]
    for name in ("trace.jsonl", "mooncake.jsonl"):
        (home / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return home


@pytest.fixture(scope="module")
def server(home):
    with running_server(SMALL_MODEL, [f"--state-dir={home / 'state'}"], cwd=home) as server:
        yield server


def script_for(page, server, home):
    """Return a script in which Bash finds no program, and so passes each command to `dispatch`."""
    dispatch = f'PATH={shlex.quote(os.environ["PATH"])} {shlex.quote(sys.executable)} -m tests.docs.dispatch "$@"'
    lines = [f"command_not_found_handle() {{ {dispatch}; }}", "source() { :; }", "PATH=/nonexistent"]
    for block in blocks_of(page):
        # grpcurl is optional for developers, and .ci/run installs it.
        if not block.runs or ("grpcurl" in block.code and not shutil.which("grpcurl")):
            continue
        code = re.sub(r"http://127\.0\.0\.1:(8000|8080)", server.url, block.code)
        code = code.replace(DEFAULT_ADDRESS, server.address)
        assert set(re.findall(r"127\.0\.0\.1:\d+", code)) <= {server.address, server.url.removeprefix("http://")}
        if block.language == "python":
            (file := home / f"{page.stem}_{block.line}.py").write_text(PREAMBLES.get(page.name, "") + code)
            code = f"python {file.name}"
        lines += [f"echo 'Running {block}' >&2", code]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(block.runs for block in blocks_of(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, server, home):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "EXAMPLES_ADDRESS": server.address, "HF_HUB_OFFLINE": "1"}
    command = [BASH, "-e", "-o", "pipefail", "-c", script_for(page, server, home)]
    done = subprocess.run(command, cwd=home, env=variables, input=TYPED, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(PRINTED.get(page.name, ""), done.stdout), done.stdout
