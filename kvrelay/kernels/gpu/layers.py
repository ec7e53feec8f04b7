"""The GPU's kernel set: cuBLAS for unquantized products of several rows, and Triton for everything else."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.adapter_tables import DeviceAdapter
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.gpu import attention, kv_store, lora, norm_activation, prefix_attention, sampler, single_row
from kvrelay.kernels.gpu.device import Gpu
from kvrelay.kernels.gpu.gated_delta import TritonGatedDelta
from kvrelay.kernels.gpu.latent_attention import TritonLatentAttention
from kvrelay.kernels.gpu.moe import TritonMoE
from kvrelay.kernels.gpu.packing import DeviceCopier
from kvrelay.kernels.gpu.quantized_linear import QuantizedLinear
from kvrelay.kernels.gpu.recorder import CudaRecorder
from kvrelay.kernels.interface import (
    AttentionSpec,
    GatedDeltaSpec,
    Kernels,
    LatentAttentionSpec,
    LinearSpec,
    MoEKernelSpec,
    Norm,
)
from kvrelay.kernels.lora import AdapterRows, LowRank
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.reference import ReferenceLinear
from kvrelay.kernels.sampling import SamplingState

ARRIVAL_COUNTERS = 1 << 16
"""Kernels that split a sum among programs count them here. This covers 512 key ranges of 128 KV heads."""


@dataclass(frozen=True)
class TritonLinear(ReferenceLinear):
    gpu: Gpu

    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        spec, norm, x = self.spec, self.spec.norm, x.contiguous()
        assert isinstance(spec.weight, Tensor)
        if adapters and (spec.site is None or not adapters.changes(spec.site)):
            adapters = None
        if norm and (len(x) > 1 or adapters or norm.centered or norm.bias is not None):
            x, norm = norm_activation.normalize(x, norm, self.gpu), None
        if len(x) == 1 and not adapters:
            return single_row.linear(x, spec, norm, None if residual is None else residual.contiguous(), self.gpu)
        activated = spec.gated or spec.activation != "none"
        if spec.bias is None and not activated and residual is not None:
            y, residual = torch.addmm(residual, x, spec.weight.T), None
        elif spec.bias is None and not activated and spec.float_output and x.is_cuda:
            y = torch.mm(x, spec.weight.T, out_dtype=torch.float32)
        else:
            y = functional.linear(x, spec.weight, spec.bias)
        if adapters and spec.site is not None:
            lora.add_updates(y, x, adapters, spec.site, self.first_output, self.gpu)
        if activated:
            y = norm_activation.activate(y, spec.activation, spec.gated, self.gpu)
        if residual is not None:
            y += residual
        return y.float() if spec.float_output else y


@dataclass(frozen=True)
class TritonNorm:
    norm: Norm
    gpu: Gpu

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        residual = None if residual is None else residual.contiguous()
        return norm_activation.normalize(x.contiguous(), self.norm, self.gpu, residual)


@dataclass(frozen=True)
class TritonAttention:
    spec: AttentionSpec
    arrivals: Tensor
    gpu: Gpu

    def __post_init__(self) -> None:
        if any(
            norm and (norm.centered or norm.bias is not None) for norm in (self.spec.query_norm, self.spec.key_norm)
        ):
            raise ValueError("the triton kernels give heads an RMS norm, and no other")

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        kv_store.store(qkv.contiguous(), batch, pages, self.spec, self.gpu)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        qkv = qkv.contiguous()
        y, lse = attention.attend(qkv, batch, pages, self.spec, self.arrivals, self.gpu)
        if batch.prefix_rows:
            prefix_attention.add_prefixes(y, lse, qkv, batch, pages, self.spec, self.gpu)
        return y


class TritonKernels(Kernels):
    """On a CPU these kernels run only in Triton's interpreter, which tests and dry runs use."""

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu | None = None) -> None:
        self.name = "triton"
        self.device = device
        self.dtype = dtype
        # The interpreter has no graphs, so there a replay runs the action again.
        self.new_recorder = CudaRecorder if device.type == "cuda" else lambda: lambda action: action
        self._gpu = gpu or Gpu.of(device)
        self._arrivals = torch.zeros(ARRIVAL_COUNTERS, dtype=torch.int32, device=device)
        self._stream = torch.get_device_module(device).Stream(priority=-1)

    def linear(self, spec: LinearSpec) -> TritonLinear | QuantizedLinear:
        if isinstance(spec.weight, QuantizedWeight):
            return QuantizedLinear.of(spec, self.dtype, self._arrivals, self._gpu)
        return TritonLinear(replace(spec, weight=spec.weight.contiguous()), self.dtype, self._gpu)

    def attention(self, spec: AttentionSpec) -> TritonAttention:
        return TritonAttention(spec, self._arrivals, self._gpu)

    def latent_attention(self, spec: LatentAttentionSpec) -> TritonLatentAttention:
        return TritonLatentAttention(spec, self._gpu)

    def gated_delta(self, spec: GatedDeltaSpec) -> TritonGatedDelta:
        return TritonGatedDelta(spec, self._gpu)

    def moe(self, spec: MoEKernelSpec) -> TritonMoE:
        return TritonMoE(spec, self, self._arrivals, self._gpu)

    def norm(self, norm: Norm) -> TritonNorm:
        return TritonNorm(norm, self._gpu)

    def adapter(self, updates: Mapping[int, tuple[LowRank, ...]]) -> DeviceAdapter:
        return DeviceAdapter.of(updates, self.device)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        return sampler.sample(logits, slots, positions, state)

    @contextmanager
    def copy_stream(self) -> Iterator[None]:
        """Run the body on the copy stream, and wait for it. torch keeps a separate memory pool for each stream."""
        runtime = torch.get_device_module(self.device)
        with runtime.stream(self._stream):
            yield
            done = runtime.Event()
            done.record()
        done.synchronize()

    def copier(self, layers: Sequence[Tensor]) -> DeviceCopier:
        return DeviceCopier(layers, self.copy_stream)
