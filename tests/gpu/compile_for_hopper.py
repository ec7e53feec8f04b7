"""Runs a worker's start-up and then some traffic, with each launch compiled for an H100 and not run. It prints JSON."""

import json
import sys

import torch
from absent_gpu import compile_launches

from kvrelay.bench.gpu.harness import RESTORE_METHODS, ModelHarness
from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.random_prefix import random_prefix
from kvrelay.engine.engine import Engine
from kvrelay.kernels.batch import Span
from kvrelay.kernels.gpu.device import Gpu
from kvrelay.kernels.gpu.layers import TritonKernels

compiled = compile_launches(90)
gpu_kernels = TritonKernels(torch.device("cpu"), getattr(torch, sys.argv[2]), Gpu(has_dependent_launch=True))
gpu_kernels.new_recorder = lambda: lambda action: action() or action  # A capture runs its action.
model = build_decoder(json.loads(sys.argv[1]), gpu_kernels)
Engine(model, 64).calibrate()
at_start = len(compiled)
harness = ModelHarness(model, 17, 40, 33)
for tokens in (1, 16, 39):
    harness.prepare_restore(tokens)
    for method in RESTORE_METHODS:
        harness.restore(method)
for streams in (1, 3, 16, 17):
    harness.decode(dict.fromkeys(range(streams), 39))
harness.step({0: range(39, 40), 1: range(9, 16)})
if not model.cannot_compact:
    prefix = random_prefix(9, [17] * len(model.states) * model.spec.kv_heads, harness.store.all_pages())
    spans = [Span(harness.blocks[0], 0, 17, prefix=prefix), Span(harness.blocks[1], 3, 4, prefix=prefix)]
    model.forward(range(18), spans, harness.store.layers, [1])

kernels = [
    {"name": k.name, "shared": k.metadata.shared, "wgmma": "wgmma" in k.asm["ptx"], "bytes": len(k.asm["cubin"])}
    for k in compiled.values()
]
print(json.dumps({"kernels": kernels, "late": kernels[at_start:]}))
