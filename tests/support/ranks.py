"""Tensor-parallel ranks of a decoder as threads of this process, which need no network."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.options import ModelOptions
from kvrelay.models.tensor_parallel import TensorParallelGroup


class ThreadGroup(TensorParallelGroup):
    def __init__(self, rank, tensors, meeting):
        super().__init__(rank, len(tensors))
        self._tensors, self._meeting = tensors, meeting

    def _exchange(self, tensor):
        self._tensors[self.rank] = tensor.clone()
        self._meeting.wait()
        tensors = list(self._tensors)
        self._meeting.wait()
        return tensors

    def all_reduce(self, partial):
        return partial.copy_(sum(self._exchange(partial)))

    def broadcast(self, tensor):
        return self._exchange(tensor)[0]

    def gather(self, columns, count):
        return torch.cat(self._exchange(columns), dim=1)


def shards(folder, degree=2, **options):
    tensors, meeting = [None] * degree, threading.Barrier(degree, timeout=60)
    kernels, options = select_kernels("cpu", "float32", "reference"), ModelOptions(**options)
    return [Decoder(folder, kernels, options, ranks=ThreadGroup(rank, tensors, meeting)) for rank in range(degree)]


def on_each(models, work):
    """Run `work` on every rank at once, and return the leader's result."""
    with ThreadPoolExecutor(len(models)) as threads:
        leader, *_ = threads.map(work, models)
    return leader
