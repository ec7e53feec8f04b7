"""Converts to and from FP8 E4M3. Triton has no such type below compute capability 8.9, so there it is uint8."""

import triton
import triton.language as tl

from kvrelay.kernels.gpu.device import INTERPRETED


@triton.jit
def to_fp8_bits(values: tl.tensor) -> tl.tensor:
    """Round to the nearest FP8 value, with ties to even, and return uint8. Magnitudes stop at 448, and NaN stays."""
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
    # Twenty bits of the mantissa are rounded away, and the exponent's bias goes from 127 to 7.
    normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3)
    # Below 2 ** -6 the values are 2 ** -9 apart, as float32's are at 2 ** 14, so that sum does the rounding.
    subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 15
    code = tl.where(magnitude < 0x3C800000, subnormal, normal)
    return (tl.where(bits & 0x7FFFFFFF > 0x7F800000, 0x7F, code) | bits >> 24 & 0x80).to(tl.uint8)


@triton.jit
def from_cache(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return cached keys or values as `DTYPE`. uint8 is taken for the bits of FP8."""
    if stored.dtype == tl.uint8:
        # Sign extension fills float16's sign bit. Only NaN has the seven other bits set, and its carry makes a NaN.
        bits = stored.to(tl.int8, bitcast=True).to(tl.int32) << 7
        half = (bits & 0xBF80 | ((bits & 0x3F80) + 0x80) & 0x4000).to(tl.int16).to(tl.float16, bitcast=True)
        if INTERPRETED:
            values = half * 256.0
        else:  # Triton would otherwise move the conversion to the product's operands, where every warp repeats it.
            operands = half, tl.cast(256.0, tl.float16)
            values = tl.inline_asm_elementwise(
                "mul.f16x2 $0, $1, $2;", "=r,r,r", operands, tl.float16, is_pure=False, pack=2
            )
    else:
        values = stored
    return values.to(DTYPE)
