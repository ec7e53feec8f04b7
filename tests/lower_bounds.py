"""Installs the oldest versions that pyproject.toml accepts, and runs smoke tests on them: `make test-lower-bounds`.

The versions go into a temporary environment that lies over the present one. Everything else, including the test
tools, comes from the present environment, which is not changed.
"""

import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# Another release of torch is a download of several gigabytes.
KEPT_AS_INSTALLED = {"torch"}
# A newer package in the present environment may announce a pytest plugin that its oldest version lacks.
PLUGINS = ["--disable-plugin-autoload", "-p", "asyncio", "-p", "timeout"]
# The other stages spend their time in torch and Triton, whose versions do not change here.
GPU_STAGES = ["tokens", "hand-off", "server-speed", "quantized-kernels", "compaction"]
SMOKE_TESTS = [
    "tests/test_help.py",
    "tests/test_settings.py",
    "tests/api/test_grammars.py",
    "tests/api/test_metrics.py",
    "tests/api/test_openai.py",
    "tests/api/test_tokenizer.py",
    "tests/api/test_tracing.py::test_a_hand_off_is_traced_under_the_callers_span_with_no_text",
    "tests/bench/test_serve.py::test_both_protocols_are_measured_saved_and_compared",
    "tests/cli/test_answers.py",
    "tests/engine/test_masks.py",
    "tests/transport/test_codecs.py",
    "tests/e2e/test_clients.py",
    "tests/e2e/test_llm.py::test_a_bad_setting_is_named_before_anything_starts",
]


def oldest_versions():
    """Return a requirement for each dependency that pins it to its lower bound."""
    pins = []
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        bounds = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        if len(bounds) != 1:
            sys.exit(f"pyproject.toml must give {requirement.name} one lower bound, with >=")
        if requirement.name not in KEPT_AS_INSTALLED:
            requirement.specifier &= f"=={bounds[0]}"
            pins.append(str(requirement))
    return pins


def create_overlay(folder):
    """Create an environment that falls back on the present one's packages, and return its interpreter."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "present.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    return Path(folder, "bin", "python")


def main():
    with tempfile.TemporaryDirectory() as folder:
        python = create_overlay(folder)
        for arguments in (
            ["pip", "install", "--quiet", "--no-warn-conflicts", "--only-binary=:all:", *oldest_versions()],
            ["pytest", "--quiet", *PLUGINS, *(sys.argv[1:] or SMOKE_TESTS)],
            ["kvrelay.bench.gpu", "--dry-run", "--out", Path(folder, "gpu"), "--stages", *GPU_STAGES],
        ):
            if status := subprocess.run([python, "-m", *arguments], cwd=ROOT).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
