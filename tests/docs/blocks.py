"""Finds the code blocks in the README and the docs, and decides which of them can run on a test machine."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BASH = shutil.which("bash")

# A block that matches one of these patterns is parsed and not run. Every other shell or Python block is run.
NOT_RUN = {
    "It needs other machines.": r"^(ray|docker|kubectl) ",
    "It names another host.": r"https?://(?!127\.0\.0\.1:)|\b(?!127\.0\.0\.1:)\d+\.\d+\.\d+\.\d+:\d",
    "It starts a server of its own, and tests/e2e/test_llm.py runs it.": r"\bLLM\(",
    "It needs RDMA.": r"--require-transport rdma",
    "It is a long benchmark.": r"--scenarios goodput|^python -m (kvrelay\.bench|benchmarks)\.",
}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def runs(self):
        excused = any(re.search(pattern, self.code, re.MULTILINE) for pattern in NOT_RUN.values())
        return self.language in ("sh", "python") and not excused

    def commands(self):
        """Return the arguments of each program that a shell block calls. Bash expands them, and finds no program."""
        recorder = 'command_not_found_handle() { printf "%s\\0" "$(IFS=$\'\\1\'; echo "$*")" >> "$CALLS"; echo x; }'
        with tempfile.TemporaryDirectory() as folder:
            (calls := Path(folder, "calls")).touch()
            script = f"{recorder}\nsource() {{ :; }}\n{self.code}"
            variables = {"PATH": folder, "HOME": folder, "CALLS": str(calls)}
            subprocess.run([BASH, "-ec", script], cwd=folder, env=variables, stdout=subprocess.DEVNULL, check=True)
            return [call.split("\1") for call in calls.read_text().split("\0")[:-1]]


def blocks_of(page):
    fences = [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]
    return [Block(page, fence.map[0] + 1, fence.info.strip(), fence.content) for fence in fences]
