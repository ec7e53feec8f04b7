"""Finds the package's Triton functions in its source, so that tests can ask for each one without importing Triton."""

import re
from pathlib import Path

import kvrelay

PACKAGE = Path(kvrelay.__file__).parent


def _sources():
    return {file: text for file in PACKAGE.rglob("*.py") if "@triton.jit" in (text := file.read_text())}


def triton_functions():
    """Return the qualified name of each kernel, and of each function that kernels call."""
    return {
        ".".join((*file.relative_to(PACKAGE.parent).with_suffix("").parts, name))
        for file, text in _sources().items()
        for name in re.findall(r"^@triton\.jit[^:]*?\ndef (\w+)", text, re.MULTILINE)
    }


def entry_kernels():
    """Return the plain name of each function that is launched with a grid."""
    indexed = set(re.findall(r"(\w+)\[", "".join(_sources().values())))
    return {name.rpartition(".")[2] for name in triton_functions()} & indexed
