"""Tests of the GPU code. Without a GPU, kernels run in Triton's interpreter, whose bfloat16 products are wrong."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["*"]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16] if DEVICE.type == "cuda" else [torch.float32, torch.float16]


def triton_kernels(dtype):
    from kvrelay.kernels.gpu.layers import TritonKernels

    torch.manual_seed(0)
    return TritonKernels(DEVICE, dtype)


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    return triton_kernels(request.param)
