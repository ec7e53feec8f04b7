"""The Python side of the compiled CPU kernels. It packs weights, and checks each tensor before passing its address.

Spans and their block tables are not checked, because they come only from the scheduler. A batch must have a span.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast, get_args

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.errors import SetupError
from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import Activation, AttentionSpec, Kernels, LayerParts, LinearSpec, Norm
from kvrelay.kernels.memory import HugePageArena, huge_page_bytes
from kvrelay.kernels.sampling import RESULT_WORDS, SETTINGS, SamplingState

LANES = {"avx512-bf16": 16, "amx": 16, "avx512": 16, "avx2": 8}
"""The kernel sets in order of preference. `amx` is not first, because it has run only under emulation."""
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ACTIVATIONS = get_args(Activation)
MAX_HEAD_DIM = 512


class Target(NamedTuple):
    instruction_set: int
    lanes: int
    dtype: int

    @property
    def fields(self) -> tuple[int, int, int, int]:
        """A call runs on as many threads as torch's own operations would on the calling thread."""
        return (*self, torch.get_num_threads())


def runnable() -> list[str]:
    """Return the names of the kernel sets that this processor can run, in order of preference."""
    return [name for index, name in enumerate(LANES) if _vector.supported() >> index & 1]


@dataclass(frozen=True)
class VectorLinear:
    """`panels` holds each panel's address in `weights`. See multiply.h, squeeze.h and narrow.h in csrc/ for panels."""

    target: Target
    dtype: torch.dtype
    weights: Tensor
    panels: Tensor
    bias: Tensor | None
    norm: Norm | None
    inputs: int
    outputs: int
    activation: Activation
    gated: bool
    result_dtype: torch.dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, dtype = x.shape[0], self.dtype
        y = torch.empty(rows, self.outputs, dtype=self.result_dtype)
        added = 0 if residual is None else _address(residual, (rows, self.outputs), dtype)
        _vector.linear(
            self.target.fields, self.fields, _address(x, (rows, self.inputs), dtype), added, y.data_ptr(), rows
        )
        return y

    def last_outputs(self, outputs: int) -> "VectorLinear":
        width = 2 * self.target.lanes
        skipped = (self.outputs - outputs) // width
        bias = None if self.bias is None else self.bias[skipped * width :]
        return replace(self, panels=self.panels[skipped:], bias=bias, outputs=self.outputs - skipped * width)

    def weight_rows(self, indices: Tensor) -> Tensor:
        outputs = array("q", indices.tolist())
        if outputs and not 0 <= min(outputs) <= max(outputs) < self.outputs:
            raise IndexError(f"rows {min(outputs)} to {max(outputs)} are not all among a layer's {self.outputs}")
        dtype = _packed_from(self.dtype)
        rows = torch.empty(len(outputs), self.inputs + _input_padding(self.inputs, dtype), dtype=dtype)
        row_bytes = rows.stride(0) * rows.itemsize
        _vector.weight_rows(self.target.fields, self.fields, *outputs.buffer_info(), rows.data_ptr(), row_bytes)
        return rows[:, : self.inputs].to(self.dtype).contiguous()

    @cached_property
    def fields(self) -> tuple[object, ...]:
        weights = (self.panels.data_ptr(), _optional_address(self.bias), self.inputs, self.outputs)
        finish = (ACTIVATIONS.index(self.activation), self.gated, self.result_dtype == torch.float32)
        return (*weights, *finish, _norm_fields(self.norm))


class VectorAttention:
    def __init__(self, target: Target, spec: AttentionSpec, dtype: torch.dtype) -> None:
        if spec.head_dim % 2 or spec.head_dim > MAX_HEAD_DIM:
            raise SetupError(
                f"the vector kernels need an even head size of at most {MAX_HEAD_DIM}, and this model's is "
                f"{spec.head_dim}; use --kernels reference"
            )
        self._target = target
        self._dtype = dtype
        self._spec = spec = replace(spec, query_norm=_in_float32(spec.query_norm), key_norm=_in_float32(spec.key_norm))
        shape = (spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.fp8_cache, spec.scale)
        self.fields = (*shape, _norm_fields(spec.query_norm), _norm_fields(spec.key_norm))

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        tensors = self._tensors(qkv, 2 * self._spec.kv_heads, batch, pages)
        _vector.store(self._target.fields, self.fields, self.tables_of(batch), *tensors, 0)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        spec = self._spec
        y = torch.empty(batch.rows, spec.heads * spec.head_dim, dtype=self._dtype)
        tensors = self._tensors(qkv, spec.heads, batch, pages)
        _vector.attend(self._target.fields, self.fields, self.tables_of(batch), *tensors, y.data_ptr())
        return y

    def _tensors(self, qkv: Tensor, heads_read: int, batch: Batch, pages: Tensor) -> tuple[int, int, int, int]:
        width = max(qkv.shape[1], heads_read * self._spec.head_dim)
        return (
            _address(qkv, (batch.rows, width), self._dtype),
            width,
            self.address_of(pages, pages.shape[3]),
            pages.shape[3],
        )

    def tables_of(self, batch: Batch) -> tuple[int, ...]:
        if (rotated := 2 * batch.cos.shape[1]) > self._spec.head_dim:
            raise ValueError(f"RoPE cannot rotate {rotated} values in a head of {self._spec.head_dim}")
        return batch.addresses

    def address_of(self, pages: Tensor, block_tokens: int) -> int:
        spec, lanes = self._spec, self._target.lanes
        if block_tokens % lanes:
            raise ValueError(f"a page must hold a multiple of {lanes} tokens, not {block_tokens}")
        shape = (pages.shape[0], spec.kv_heads, 2, block_tokens, spec.head_dim)
        return _address(pages, shape, spec.cache_dtype(self._dtype))


class VectorStack:
    """Runs many layers in one native call. Between separate calls, all cores would idle while Python ran."""

    def __init__(self, target: Target, layers: Sequence[LayerParts], parallel_residual: bool) -> None:
        self._target = target
        self._parallel_residual = parallel_residual
        self._attentions = [cast(VectorAttention, layer.attention) for layer in layers]
        self._linears = [cast(Sequence[VectorLinear], layer[1:]) for layer in layers]
        self._fields = tuple(
            (attention.fields, *(linear.fields for linear in linears))
            for attention, linears in zip(self._attentions, self._linears, strict=True)
        )
        widths = [(qkv.outputs, out.inputs, out.outputs, up.outputs) for qkv, out, up, _ in self._linears]
        self._widths = [max(column) for column in zip(*widths, strict=True)]

    def __call__(self, x: Tensor, batch: Batch, pages: Sequence[Tensor], layers: range) -> Tensor:
        if not layers:
            return x
        first = self._linears[0][0]
        hidden = x.clone()
        block_tokens = pages[0].shape[3]
        scratch = [hidden.new_empty(batch.rows, width) for width in self._widths]
        buffers = (_address(hidden, (batch.rows, first.inputs), first.dtype), *(b.data_ptr() for b in scratch))
        addresses = array("q", [self._attentions[index].address_of(pages[index], block_tokens) for index in layers])
        model = (self._target.fields, self._fields[layers.start : layers.stop], self._parallel_residual)
        tables = self._attentions[0].tables_of(batch)  # Every layer has the same head size.
        _vector.stack(*model, tables, addresses.buffer_info()[0], block_tokens, buffers, batch.rows)
        return hidden


class VectorKernels(Kernels):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._target = Target(list(LANES).index(name), LANES[name], DTYPES.index(dtype))
        self._arena = HugePageArena()

    def linear(self, spec: LinearSpec) -> VectorLinear:
        outputs, inputs = spec.weight.shape
        weight = spec.weight.to(self.dtype).to(_packed_from(self.dtype))
        padded = _padded(weight, _input_padding(inputs, weight.dtype), axis=1)
        words = self._in_panel_order(padded, spec.gated).contiguous().view(torch.int32).transpose(1, 2)
        bias = None if spec.bias is None else self._in_panel_order(spec.bias[:, None].float(), spec.gated).flatten()
        return VectorLinear(
            self._target,
            self.dtype,
            *self._pack(words),
            bias=bias,
            norm=_in_float32(spec.norm),
            inputs=inputs,
            outputs=outputs // 2 if spec.gated else outputs,
            activation=spec.activation,
            gated=spec.gated,
            result_dtype=torch.float32 if spec.float_output else self.dtype,
        )

    def attention(self, spec: AttentionSpec) -> VectorAttention:
        return VectorAttention(self._target, spec, self.dtype)

    def stack(self, layers: Sequence[LayerParts], parallel_residual: bool) -> VectorStack:
        return VectorStack(self._target, layers, parallel_residual)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        rows, (slot_count, vocabulary) = logits.shape[0], state.counts.shape
        results = torch.empty(rows, RESULT_WORDS, dtype=torch.int32)
        inputs = (
            _address(logits, (rows, vocabulary), torch.float32),
            _address(slots, (rows,), torch.int32),
            _address(positions, (rows,), torch.int32),
        )
        tables = (
            _address(state.settings, (slot_count, SETTINGS.itemsize // 4), torch.int32),
            _address(state.last_tokens, (slot_count,), torch.int32),
            _address(state.counts, (slot_count, vocabulary), torch.int32),
            _address(state.biases, (slot_count, vocabulary), torch.float32),
        )
        _vector.sample(self._target.fields, *inputs, tables, results.data_ptr(), rows, vocabulary, slot_count)
        return results

    def _pack(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Pack [panel, word, column] in the kernels' stored format. Return the bytes and each panel's address."""
        plain = words.contiguous()
        sizes = torch.empty(len(words), dtype=torch.int64)
        panels = (self._target.fields, plain.data_ptr(), len(plain), plain.shape[1])
        _vector.pack(*panels, 0, sizes.data_ptr())
        size, offsets = int(sizes.sum()), sizes.cumsum(0) - sizes
        packed = huge_page_bytes(size) if self.shared_weights else self._arena.zeros((size,), torch.uint8)
        addresses = packed.data_ptr() + offsets
        _vector.pack(*panels, addresses.data_ptr(), sizes.data_ptr())
        weights = self.keep(packed)
        return weights, weights.data_ptr() + offsets

    def _in_panel_order(self, weight: Tensor, gated: bool) -> Tensor:
        """Reshape [outputs, inputs] to [panel, column, inputs], with each gate in the same panel as its value."""
        width = self._target.lanes * (1 if gated else 2)
        parts = [
            _padded(part, -len(part) % width, axis=0).unflatten(0, (-1, width))
            for part in weight.chunk(2 if gated else 1)
        ]
        return torch.cat(parts, dim=1) if gated else parts[0]


def _packed_from(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that panels are packed from. The packing itself narrows float32 to float16 where it can."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def _input_padding(inputs: int, dtype: torch.dtype) -> int:
    """Return the number of zeros that pad a weight row to an even number of 32-bit words."""
    return -inputs % (8 // dtype.itemsize)


def _padded(matrix: Tensor, zeros: int, axis: int) -> Tensor:
    return functional.pad(matrix, (0, zeros) if axis else (0, 0, 0, zeros)) if zeros else matrix


def _address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if tensor.shape != shape or tensor.dtype != dtype or not (tensor.is_contiguous() and tensor.is_cpu):
        raise ValueError(
            f"expected a contiguous {dtype} tensor of shape {shape} on the CPU, got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()


def _optional_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _in_float32(norm: Norm | None) -> Norm | None:
    if norm is None:
        return None
    return replace(norm, weight=norm.weight.float(), bias=None if norm.bias is None else norm.bias.float())


def _norm_fields(norm: Norm | None) -> tuple[int, int, float, bool]:
    if norm is None:
        return (0, 0, 0.0, False)
    return (norm.weight.data_ptr(), _optional_address(norm.bias), norm.eps, norm.centered)
