import pytest
import torch

from kvrelay.kernels.select import select_kernels
from tests.support.kernels import COMPILED


@pytest.fixture(params=COMPILED, ids=str)
def kernels(request, use_threads):
    torch.manual_seed(0)
    use_threads(2)
    name, dtype = request.param
    return select_kernels("cpu", dtype, name)
