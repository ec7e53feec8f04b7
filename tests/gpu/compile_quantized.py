"""Compiles a quantized layer and FP8 attention in bfloat16, for the compute capability given. It prints JSON."""

import json
import sys

import torch
from absent_gpu import compile_launches, described

from kvrelay.bench.gpu.random_models import SERVED_FORMATS
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.gpu.device import Gpu
from kvrelay.kernels.gpu.layers import TritonKernels
from kvrelay.kernels.interface import AttentionSpec, LinearSpec

capability, shared_bytes, cpu = int(sys.argv[1]), int(sys.argv[2]), torch.device("cpu")
compiled = compile_launches(capability)
kernels = TritonKernels(cpu, torch.bfloat16, Gpu(capability >= 90, capability >= 89, shared_bytes))
attention = kernels.attention(AttentionSpec(4, 1, 32, 0.1, fp8_cache=True))
batch, qkv = Batch([Span([0], 0, 2), Span([1], 0, 1)], Rotary(), cpu), torch.empty(3, 192, dtype=torch.bfloat16)
for call in (attention.store, attention.attend):
    call(qkv, batch, torch.empty(2, 1, 2, 16, 32, dtype=torch.float8_e4m3fn))

layer = kernels.linear(LinearSpec(SERVED_FORMATS[sys.argv[3]].random(256, 1024, cpu), activation="silu", gated=True))
x = torch.empty(20_000, 1024, dtype=torch.bfloat16)
layer(x[:1])
at_start = len(compiled)
for rows in (2, 16, 17, 64, 100, 20_000):
    layer(x[:rows])
print(json.dumps({"kernels": list(map(described, compiled.values())), "late": len(compiled) - at_start}))
