"""Reads the tensors of FP8, compressed-tensors, AWQ, GPTQ and MXFP4 checkpoints into the kernels' layout.

The tensors decide which modules are quantized, and the config says how to read them.
"""

import math
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.models.checkpoint import Checkpoint, unwrapped
from kvrelay.models.quantization.layout import Weight, arrange, fuse_dense
from kvrelay.models.quantization.spec import MXFP4_GROUP, QuantizationSpec, Scheme
from kvrelay.models.reading import DEFAULT_READING, Reading
from kvrelay.models.stored_weight import StoredWeight
from kvrelay.models.tensor_file import FLOAT_TYPES, StoredTensor

Shape = tuple[int, int]
"""The outputs and inputs of a weight."""
MatrixReader = Callable[[range, range], Tensor]
"""A function that reads some adjacent rows and columns of a matrix."""

SCALE_SUFFIXES = {
    "fp8": (".weight_scale_inv", ".weight_scale"),
    "compressed-tensors": (".weight_scale",),
    "mxfp4": ("_scales",),
}
"""The names of a module's scales. AWQ and GPTQ call them `scales`. All of them multiply, even `weight_scale_inv`."""
SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0")
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""AWQ packs eight outputs in a word, and puts output i in the nibble `AWQ_NIBBLES[i]`."""
GPTQ_V1_OFFSETS = {4: 0x11111111, 8: 0x01010101}
"""GPTQ v1 stores each zero less one. GPTQModel subtracts from whole words, so a 0 borrows from the next zero."""


class QuantizedCheckpoint(Checkpoint):
    def __init__(
        self, folder: Path, prefix: str | tuple[str, ...], spec: QuantizationSpec, reading: Reading = DEFAULT_READING
    ) -> None:
        super().__init__(folder, prefix, reading)
        self._spec = spec
        self._scale_suffixes = SCALE_SUFFIXES.get(spec.method, (".scales",))
        if not any(name.endswith((*self._scale_suffixes, "_scale_inv")) for name in super().unread()):
            raise ModelError(
                f"the model's config says that it is quantized ({spec.label}), "
                f"but the checkpoint has no tensor named *{self._scale_suffixes[0]}"
            )

    def has_module(self, module: str) -> bool:
        return super().has_module(module) or self._scales_name(module) is not None

    def weight(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight | StoredWeight:
        if (scales_name := self._scales_name(module)) is None:
            return super().weight(module, outputs, inputs, transposed)
        scheme = self._scheme(scales_name)
        if self._spec.method not in SCALE_SUFFIXES:
            return self._awq_or_gptq(module, scheme, (outputs, inputs))
        if not transposed:
            return self._scaled(module, scales_name, scheme, (outputs, inputs))
        # The scales of a transposed weight follow its stored rows, which the kernels' layout cannot express.
        stored = self._scaled(module, scales_name, scheme, (inputs, outputs))
        return fuse_dense([stored], torch.device("cpu"), torch.float32).T

    def stacked_weights(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False
    ) -> Iterable[Weight | StoredWeight]:
        if self._spec.method == "mxfp4" and f"{name}_blocks" in self:
            return self._mxfp4_experts(name, count, (outputs, inputs))
        if transposed or (scales_name := f"{name}_scale_inv") not in self:
            return super().stacked_weights(name, count, outputs, inputs, transposed)
        scheme, shape = self._scheme(scales_name), (outputs, inputs)
        values = self.use_typed(name, ["F8_E4M3"], (count, *shape)).unbind()
        scales = self.use_typed(scales_name, SCALE_TYPES, (count, *_grid(scheme, shape))).read()
        experts = zip(map(self.part_reader, values), scales, strict=True)
        return [_weight(scheme, shape, *expert, zeros=None) for expert in experts]

    def unread(self) -> list[str]:
        """AutoGPTQ saves a bias of zeros for each module that has none. Those are left out."""
        return [
            name for name in super().unread() if not (name.endswith(".bias") and not self.stored(name).read().any())
        ]

    def _scales_name(self, module: str) -> str | None:
        return next((module + suffix for suffix in self._scale_suffixes if module + suffix in self), None)

    def _scheme(self, scales_name: str) -> Scheme:
        module = unwrapped(self.stored(scales_name).name).rpartition(".")[0]
        # A multimodal checkpoint's head is `language_model.lm_head`, which the targets know without its prefix.
        if (scheme := self._spec.target_of(module) or self._spec.target_of(scales_name.rpartition(".")[0])) is None:
            raise ModelError(f"{module} is quantized, but is not among the targets of the quantization config")
        return scheme

    def _scaled(self, module: str, scales_name: str, scheme: Scheme, shape: Shape) -> StoredWeight:
        """Read a module of an FP8 or compressed-tensors checkpoint. Their integers are signed."""
        stored_grid = self.stored(scales_name).shape
        if self._spec.method == "fp8" and scheme.group is None and math.prod(stored_grid) > 1:
            # With no block size in the config, the scales are by channel, or in transformers' default blocks.
            by_channel = stored_grid in (shape[:1], (shape[0], 1))
            scheme = Scheme("fp8") if by_channel else Scheme("fp8", 128, 128)
        grid = _grid(scheme, shape)
        scales = self._use_grid(scales_name, SCALE_TYPES, grid).read()
        if f"{module}.weight_shape" in self:
            stated = self.use_typed(f"{module}.weight_shape", ["I64", "I32"], (2,)).read().tolist()
            if tuple(stated) != shape:
                raise ModelError(f"{module}.weight_shape is {stated}, but config.json implies {shape}")
        if scheme.kind == "fp8":
            values = self.part_reader(self.use_typed(f"{module}.weight", ["F8_E4M3"], shape))
        elif f"{module}.weight_packed" in self:
            values = self._unpacked(f"{module}.weight_packed", scheme, shape)
        else:
            values = self._from_signed(f"{module}.weight", scheme, shape)
        zeros, zeros_name = None, f"{module}.weight_zero_point"
        if scheme.symmetric:
            types = [*FLOAT_TYPES, "F8_E4M3", "I8"]
            if zeros_name in self and self._use_grid(zeros_name, types, grid).read().float().any():
                raise ModelError(f"{zeros_name} is not zero, but the quantization config says symmetric")
        elif zeros_name in self and self.stored(zeros_name).kind == "I32":
            zeros = self._unpacked(zeros_name, scheme, grid, packed_dim=0)(*map(range, grid))
        else:
            zeros = self._from_signed(zeros_name, scheme, grid)(*map(range, grid))
        return _weight(scheme, shape, values, scales, zeros, self._groups(f"{module}.weight_g_idx", shape[1], grid[1]))

    def _mxfp4_experts(self, name: str, count: int, shape: Shape) -> list[StoredWeight]:
        """The values are already in the kernels' layout. A scale is stored as a biased exponent."""
        outputs, inputs = shape
        if inputs % MXFP4_GROUP:
            raise ModelError(f"{name} has {inputs} inputs, but MXFP4 needs a multiple of {MXFP4_GROUP}")
        grid = (count, outputs, inputs // MXFP4_GROUP)
        blocks = self.use_typed(f"{name}_blocks", ["U8"], (*grid, MXFP4_GROUP // 2)).viewed(count, outputs, inputs // 2)
        exponents = self.use_typed(f"{name}_scales", ["U8", "F8_E8M0"], grid)

        def read(values: StoredTensor, own_exponents: StoredTensor, rows: range, columns: range) -> QuantizedWeight:
            assert columns.start % MXFP4_GROUP == columns.stop % MXFP4_GROUP == 0  # `valid_degrees` allows no other.
            groups = range(columns.start // MXFP4_GROUP, columns.stop // MXFP4_GROUP)
            scales = self.part_reader(own_exponents)(rows, groups).view(torch.float8_e8m0fnu).bfloat16()
            if scales.isnan().any():
                raise ModelError(f"{name}_scales holds a NaN")
            packed = self.part_reader(values)(rows, range(columns.start // 2, columns.stop // 2))
            return QuantizedWeight("mxfp4", packed, scales, None, MXFP4_GROUP, len(columns))

        experts = zip(blocks.unbind(), exponents.unbind(), strict=True)
        return [StoredWeight(partial(read, *own), range(outputs), range(inputs), is_quantized=True) for own in experts]

    def _awq_or_gptq(self, module: str, scheme: Scheme, shape: Shape) -> StoredWeight:
        """Both store [inputs, outputs]. AWQ packs the outputs of its values, and GPTQ their inputs."""
        (outputs, inputs), method = shape, self._spec.method
        groups = _grid(scheme, shape)[1]
        values = self._unpacked(f"{module}.qweight", scheme, (inputs, outputs), packed_dim=1 if method == "awq" else 0)
        scales = self.use_typed(f"{module}.scales", FLOAT_TYPES, (groups, outputs)).read()
        zeros = None
        if f"{module}.qzeros" in self or not scheme.symmetric:
            offset = GPTQ_V1_OFFSETS[scheme.bits] if method == "gptq" else 0
            read_zeros = self._unpacked(f"{module}.qzeros", scheme, (groups, outputs), offset=offset)
            zeros = read_zeros(range(groups), range(outputs)).T
            if scheme.symmetric and method != "awq" and _is_off_by_one(zeros, scheme):
                zeros = None
        input_groups = self._groups(f"{module}.g_idx", inputs, groups)
        return _weight(scheme, shape, lambda rows, columns: values(columns, rows).T, scales.T, zeros, input_groups)

    def _unpacked(self, name: str, scheme: Scheme, shape: Shape, packed_dim: int = 1, offset: int = 0) -> MatrixReader:
        """Use unsigned integers that are packed in int32 words. They are read as 0 to 15, or for int8 as -128 to 127.

        `offset` is first added to each word.
        """
        per_word, stored_shape = 32 // scheme.bits, list(shape)
        stored_shape[packed_dim] = -(-shape[packed_dim] // per_word)
        read_words = self.part_reader(self.use_typed(name, ["I32"], tuple(stored_shape)))

        def read(rows: range, columns: range) -> Tensor:
            part = [rows, columns]
            wanted = part[packed_dim]
            part[packed_dim] = range(wanted.start // per_word, -(-wanted.stop // per_word))
            words = read_words(*part).movedim(packed_dim, 1)
            fields = (words + offset if offset else words).flatten().view(torch.uint8).view(len(words), -1)
            fields = fields ^ 128 if scheme.bits == 8 else torch.stack((fields & 15, fields >> 4), dim=2).flatten(1)
            if self._spec.method == "awq":
                fields = fields.unflatten(1, (-1, 8))[:, :, AWQ_NIBBLES].flatten(1)
            return fields.narrow(1, wanted.start % per_word, len(wanted)).view(torch.int8).movedim(1, packed_dim)

        return read

    def _from_signed(self, name: str, scheme: Scheme, shape: Shape) -> MatrixReader:
        read_stored = self.part_reader(self._use_grid(name, ["I8"], shape))

        def read(rows: range, columns: range) -> Tensor:
            stored = read_stored(rows, columns)
            if stored.min() < -8 or stored.max() > 7:
                raise ModelError(f"{name} has values beyond the 4 bits that the quantization config gives it")
            return stored + 8

        return read_stored if scheme.kind == "int8" else read

    def _use_grid(self, name: str, types: Collection[str], grid: Shape) -> StoredTensor:
        """Use a matrix that may have been saved without its dimensions of size one."""
        stored = self.stored(name).shape if name in self else grid
        is_squeezed = [size for size in stored if size > 1] == [size for size in grid if size > 1] and len(stored) < 2
        return self.use_typed(name, types, stored if is_squeezed else grid).viewed(*grid)

    def _groups(self, name: str, inputs: int, count: int) -> Tensor | None:
        """Return each input's group if the checkpoint lists them, as it does for GPTQ's activation order."""
        if name not in self:
            return None
        groups = self.use_typed(name, ["I32", "I64"], (inputs,)).read().long()
        # compressed-tensors leaves an unused index at -1, and some GPTQ exports leave it at 0.
        if (groups == -1).all() or not groups.any():
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise ModelError(f"{name} names groups from {groups.min()} to {groups.max()}, but there are {count}")
        return groups


def _is_off_by_one(zeros: Tensor, scheme: Scheme) -> bool:
    """Whether these are a symmetric weight's zeros, stored in the other version of GPTQ than the config names."""
    middle = 8 if scheme.kind == "int4" else 0
    return bool((zeros == middle - 1).all() or (zeros == middle + 1).all())


def _grid(scheme: Scheme, shape: Shape) -> Shape:
    """Return the shape of a weight's scales. The last block of each row and column may be ragged."""
    outputs, inputs = shape
    return -(-outputs // (scheme.block_rows or outputs)), -(-inputs // (scheme.group or inputs))


def _weight(
    scheme: Scheme,
    shape: Shape,
    values: MatrixReader,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None = None,
) -> StoredWeight:
    """`values` reads parts of the weight, unpacked. `scales` and `zeros` are small, and have its whole `_grid`."""
    outputs, inputs = shape
    scales = scales if scales.itemsize == 2 else scales.float()
    if zeros is not None and (zeros == (8 if scheme.kind == "int4" else 0)).all():
        zeros = None  # AWQ and GPTQ store zeros even if they are all the default, which kernels need not read.
    all_groups = torch.arange(inputs) // (scheme.group or inputs) if groups is None else groups

    def read(rows: range, columns: range) -> QuantizedWeight:
        blocks = torch.arange(rows.start, rows.stop) // (scheme.block_rows or outputs)
        own_zeros, own_groups = None if zeros is None else zeros[blocks], all_groups[columns.start : columns.stop]
        own_inputs = torch.arange(len(columns))
        return arrange(scheme.kind, values(rows, columns), scales[blocks], own_zeros, own_groups, own_inputs)

    return StoredWeight(read, range(outputs), range(inputs), is_quantized=True)
