"""Captures CUDA graphs."""

import torch

from kvrelay.kernels.interface import Action


class CudaRecorder:
    """One recorder's graphs share one memory pool, so two of them must never run at once."""

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # During a capture, torch cannot give back cached memory to make room.
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, action: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            action()  # A graph cannot capture the compiling of kernels, or the set-up of cuBLAS or NCCL.
            self._stream.synchronize()
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                action()
            finally:
                graph.capture_end()
        return graph.replay
