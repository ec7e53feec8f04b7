"""Builds the CPU kernels. They are optional: without them kvrelay runs on its torch reference."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kvrelay/kernels/csrc")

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
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
