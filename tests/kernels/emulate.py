"""Runs the tests on the AVX-512 and AMX kernel sets, and on VNNI, on a processor that has only AVX2.

`python -m tests.kernels.emulate [pytest arguments]` builds the kernels with their intrinsics replaced by plain C++, and
runs pytest with that build. It checks the kernels' logic, but not their speed or the processor's own behaviour. The
build is used only in this process, so tests that start workers do not see it. `CXXFLAGS` can add a sanitizer.
"""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

import kvrelay.kernels

HERE = Path(__file__).parent
SOURCES = Path(kvrelay.kernels.__file__).parent / "csrc"
FLAGS = "-std=c++17 -O1 -fopenmp -fno-strict-aliasing -ffp-contract=off -mavx2 -mfma -mf16c -Wno-psabi -shared -fPIC"
REPLACEMENTS = {
    r"#pragma GCC (target|unroll).*": "",
    r"\b_mm512_": "emulated::",
    r'asm\("(?:%{vex%} )?(vpdp\w+) .*': r"sum = emulated::\1(sum, a, b);",
    r'asm\("(vpadd[wd]) .* "v"\((.*)\)\);': r"sum = emulated::\1(sum, \2);",
    r"\b_tile_": "emulated::tile_",
    r"__builtin_cpu_supports\([^)]*\)": "true",
    r"syscall\(SYS_arch_prctl[^)]*\)": "0",
}


def build(folder: Path) -> Path:
    for source in SOURCES.iterdir():
        text = source.read_text()
        for pattern, replacement in REPLACEMENTS.items():
            text = re.sub(pattern, replacement, text)
        (folder / source.name).write_text(text)
    library = folder / "_vector.abi3.so"
    includes = ["-include", str(HERE / "emulated_intrinsics.h"), "-I", sysconfig.get_path("include")]
    flags = [*FLAGS.split(), *os.environ.get("CXXFLAGS", "").split(), *includes]
    subprocess.run(["g++", *flags, *folder.glob("*.cpp"), "-o", library], check=True)
    return library


def install(library: Path) -> None:
    spec = importlib.util.spec_from_file_location("kvrelay.kernels._vector", library)
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        install(build(Path(folder)))
    return pytest.main(sys.argv[1:] or [str(HERE)])


if __name__ == "__main__":
    sys.exit(main())
