"""Reads the tensors of FP8, compressed-tensors, AWQ, GPTQ and MXFP4 checkpoints into the kernels' layout.

The tensors decide which modules are quantized, and the config says how to read them.
"""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.models.checkpoint import FLOAT_TYPES, Checkpoint
from kvrelay.models.quantization.layout import Weight, arrange
from kvrelay.models.quantization.spec import MXFP4_GROUP, QuantizationSpec, Scheme

Shape = tuple[int, int]
"""The outputs and inputs of a weight."""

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
    def __init__(self, folder: Path, prefix: str | tuple[str, ...], spec: QuantizationSpec) -> None:
        super().__init__(folder, prefix)
        self._spec = spec
        self._scale_suffixes = SCALE_SUFFIXES.get(spec.method, (".scales",))
        if not any(name.endswith((*self._scale_suffixes, "_scale_inv")) for name in super().unread()):
            raise ModelError(
                f"the model's config says that it is quantized ({spec.label}), "
                f"but the checkpoint has no tensor named *{self._scale_suffixes[0]}"
            )

    def has_module(self, module: str) -> bool:
        return super().has_module(module) or self._scales_name(module) is not None

    def weight(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight:
        if (scales_name := self._scales_name(module)) is None:
            return super().weight(module, outputs, inputs, transposed)
        scheme = self._scheme(scales_name)
        if self._spec.method not in SCALE_SUFFIXES:
            return self._awq_or_gptq(module, scheme, (outputs, inputs))
        if not transposed:
            return self._scaled(module, scales_name, scheme, (outputs, inputs))
        # The scales of a transposed weight follow its stored rows, which the kernels' layout cannot express.
        return self._scaled(module, scales_name, scheme, (inputs, outputs)).dequantized(torch.float32).T

    def stacked_weights(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False
    ) -> Iterable[Weight]:
        if self._spec.method == "mxfp4" and f"{name}_blocks" in self:
            return self._mxfp4_experts(name, count, (outputs, inputs))
        if transposed or (scales_name := f"{name}_scale_inv") not in self:
            return super().stacked_weights(name, count, outputs, inputs, transposed)
        scheme, shape = self._scheme(scales_name), (outputs, inputs)
        values = self.read_typed(name, ["F8_E4M3"], (count, *shape))
        scales = self.read_typed(scales_name, SCALE_TYPES, (count, *_grid(scheme, shape)))
        return (_weight(scheme, *expert, zeros=None) for expert in zip(values, scales, strict=True))

    def unread(self) -> list[str]:
        """AutoGPTQ saves a bias of zeros for each module that has none. Those are left out."""
        return [name for name in super().unread() if not (name.endswith(".bias") and not self.peek(name).any())]

    def _scales_name(self, module: str) -> str | None:
        return next((module + suffix for suffix in self._scale_suffixes if module + suffix in self), None)

    def _scheme(self, scales_name: str) -> Scheme:
        module = self.full_name(scales_name).rpartition(".")[0]
        if (scheme := self._spec.target_of(module)) is None:
            raise ModelError(f"{module} is quantized, but is not among the targets of the quantization config")
        return scheme

    def _scaled(self, module: str, scales_name: str, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        """Read a module of an FP8 or compressed-tensors checkpoint. Their integers are signed."""
        stored_grid = self.peek(scales_name).shape
        if self._spec.method == "fp8" and scheme.group is None and stored_grid.numel() > 1:
            # With no block size in the config, the scales are by channel, or in transformers' default blocks.
            by_channel = stored_grid in (shape[:1], (shape[0], 1))
            scheme = Scheme("fp8") if by_channel else Scheme("fp8", 128, 128)
        grid = _grid(scheme, shape)
        scales = self._read_grid(scales_name, SCALE_TYPES, grid)
        if f"{module}.weight_shape" in self:
            stated = self.read_typed(f"{module}.weight_shape", ["I64", "I32"], (2,)).tolist()
            if tuple(stated) != shape:
                raise ModelError(f"{module}.weight_shape is {stated}, but config.json implies {shape}")
        if scheme.kind == "fp8":
            values = self.read_typed(f"{module}.weight", ["F8_E4M3"], shape)
        elif f"{module}.weight_packed" in self:
            values = self._unpacked(f"{module}.weight_packed", scheme, shape)
        else:
            values = self._from_signed(f"{module}.weight", scheme, shape)
        zeros, zeros_name = None, f"{module}.weight_zero_point"
        if scheme.symmetric:
            if zeros_name in self and self._read_grid(zeros_name, [*FLOAT_TYPES, "F8_E4M3", "I8"], grid).float().any():
                raise ModelError(f"{zeros_name} is not zero, but the quantization config says symmetric")
        elif zeros_name in self and self.peek(zeros_name).dtype == torch.int32:
            zeros = self._unpacked(zeros_name, scheme, grid, packed_dim=0)
        else:
            zeros = self._from_signed(zeros_name, scheme, grid)
        return _weight(scheme, values, scales, zeros, self._groups(f"{module}.weight_g_idx", shape[1], grid[1]))

    def _mxfp4_experts(self, name: str, count: int, shape: Shape) -> Iterable[QuantizedWeight]:
        """The values are already in the kernels' layout. A scale is stored as a biased exponent."""
        outputs, inputs = shape
        if inputs % MXFP4_GROUP:
            raise ModelError(f"{name} has {inputs} inputs, but MXFP4 needs a multiple of {MXFP4_GROUP}")
        grid = (count, outputs, inputs // MXFP4_GROUP)
        blocks = self.read_typed(f"{name}_blocks", ["U8"], (*grid, MXFP4_GROUP // 2))
        exponents = self.read_typed(f"{name}_scales", ["U8", "F8_E8M0"], grid).view(torch.float8_e8m0fnu)
        for values, own_exponents in zip(blocks, exponents, strict=True):
            if (scales := own_exponents.bfloat16()).isnan().any():
                raise ModelError(f"{name}_scales holds a NaN")
            yield QuantizedWeight("mxfp4", values.flatten(1), scales, None, MXFP4_GROUP, inputs)

    def _awq_or_gptq(self, module: str, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        """Both store [inputs, outputs]. AWQ packs the outputs of its values, and GPTQ their inputs."""
        (outputs, inputs), method = shape, self._spec.method
        groups = _grid(scheme, shape)[1]
        values = self._unpacked(f"{module}.qweight", scheme, (inputs, outputs), packed_dim=1 if method == "awq" else 0)
        scales = self.read_typed(f"{module}.scales", FLOAT_TYPES, (groups, outputs))
        zeros = None
        if f"{module}.qzeros" in self or not scheme.symmetric:
            offset = GPTQ_V1_OFFSETS[scheme.bits] if method == "gptq" else 0
            zeros = self._unpacked(f"{module}.qzeros", scheme, (groups, outputs), offset=offset).T
            if scheme.symmetric and method != "awq" and _is_off_by_one(zeros, scheme):
                zeros = None
        return _weight(scheme, values.T, scales.T, zeros, self._groups(f"{module}.g_idx", inputs, groups))

    def _unpacked(self, name: str, scheme: Scheme, shape: Shape, packed_dim: int = 1, offset: int = 0) -> Tensor:
        """Read unsigned integers that are packed in int32 words. Return int4 as 0 to 15, and int8 as -128 to 127.

        `offset` is first added to each word.
        """
        stored_shape = list(shape)
        stored_shape[packed_dim] = -(-shape[packed_dim] * scheme.bits // 32)
        words = self.read_typed(name, ["I32"], tuple(stored_shape)).movedim(packed_dim, 1)
        fields = (words + offset if offset else words).flatten().view(torch.uint8).view(len(words), -1)
        fields = fields ^ 128 if scheme.kind == "int8" else torch.stack((fields & 15, fields >> 4), dim=2).flatten(1)
        if self._spec.method == "awq":
            fields = fields.unflatten(1, (-1, 8))[:, :, AWQ_NIBBLES].flatten(1)
        return fields[:, : shape[packed_dim]].view(torch.int8).movedim(1, packed_dim)

    def _from_signed(self, name: str, scheme: Scheme, shape: Shape) -> Tensor:
        stored = self._read_grid(name, ["I8"], shape)
        if scheme.kind == "int8":
            return stored
        if stored.min() < -8 or stored.max() > 7:
            raise ModelError(f"{name} has values beyond the 4 bits that the quantization config gives it")
        return stored + 8

    def _read_grid(self, name: str, types: Collection[str], grid: Shape) -> Tensor:
        """Read a matrix that may have been saved without its dimensions of size one."""
        stored = tuple(self.peek(name).shape) if name in self else grid
        is_squeezed = [size for size in stored if size > 1] == [size for size in grid if size > 1] and len(stored) < 2
        return self.read_typed(name, types, stored if is_squeezed else grid).view(grid)

    def _groups(self, name: str, inputs: int, count: int) -> Tensor | None:
        """Return each input's group if the checkpoint lists them, as it does for GPTQ's activation order."""
        if name not in self:
            return None
        groups = self.read_typed(name, ["I32", "I64"], (inputs,)).long()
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
    scheme: Scheme, values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
) -> QuantizedWeight:
    """Build a weight from unpacked `values` [outputs, inputs], and `scales` and `zeros` that have its `_grid`."""
    outputs, inputs = values.shape
    blocks = torch.arange(outputs) // (scheme.block_rows or outputs)
    scales = (scales if scales.itemsize == 2 else scales.float())[blocks]
    if zeros is not None:  # AWQ and GPTQ store zeros even if they are all the default, which kernels need not read.
        zeros = None if (zeros == (8 if scheme.kind == "int4" else 0)).all() else zeros[blocks]
    if groups is None:
        groups = torch.arange(inputs) // (scheme.group or inputs)
    return arrange(scheme.kind, values, scales, zeros, groups, torch.arange(inputs))
