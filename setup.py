"""Builds the CPU kernels. They are optional: without them kvrelay runs on its torch reference."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kvrelay/kernels/csrc")


class ParallelBuild(build_ext):
    """Compiles the instruction sets side by side. setuptools runs only separate extensions in parallel."""

    def build_extension(self, ext: Extension) -> None:
        compile_serially = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(ext)


vector_kernels = Extension(
    "kvrelay.kernels._vector",
    sources=sorted(map(str, SOURCES.glob("*.cpp"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-fopenmp", "-fno-strict-aliasing"),
        "-ffp-contract=off",  # so that a row rounds alike in every instantiation, whatever the batch's size
        "-Wno-uninitialized",  # g++ 12 warns about its own AVX-512 headers
        "-Wno-maybe-uninitialized",
    ],
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[vector_kernels] if sys.platform == "linux" and platform.machine() == "x86_64" else [],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
