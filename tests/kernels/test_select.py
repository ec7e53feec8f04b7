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


def test_float16_runs_on_the_same_set_as_the_other_dtypes():
    assert select_kernels(dtype="float16").name == select_kernels().name


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(SetupError, match="finds no GPU"):
        select_kernels("cuda")


@pytest.mark.parametrize(("capability", "cause"), [((7, 5), "this has 7.5"), ((9, 0), "Triton needs to be installed")])
def test_a_gpu_that_triton_cannot_use_gets_the_reference_and_the_cause(monkeypatch, caplog, capability, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert select_kernels("cuda", "float16").name == "reference" and cause in caplog.text
    with pytest.raises(SetupError, match=cause):
        select_kernels("cuda", name="triton")


def test_triton_on_a_cpu_is_refused():
    with pytest.raises(SetupError, match="need device cuda"):
        select_kernels("cpu", name="triton")
