import sys

import pytest
import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.select import select_kernels, vector_sets


@pytest.mark.skipif(not vector_sets(), reason="no vector kernels here")
def test_the_default_is_the_fastest_set_in_bf16():
    kernels = select_kernels()
    assert (kernels.name, kernels.dtype) == (vector_sets()[0], torch.bfloat16)


def test_without_the_extension_the_reference_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "kvrelay.kernels.vector", None)
    assert select_kernels().name == "reference"
    assert "g++" in caplog.text
    with pytest.raises(SetupError, match="avx2 cannot run here"):
        select_kernels(name="avx2")


def test_float16_runs_on_the_reference():
    assert select_kernels(dtype="float16").name == "reference"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(SetupError, match="finds no GPU"):
        select_kernels("cuda")
