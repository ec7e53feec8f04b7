// Conversions between float and FP8 E4M3, which has no infinity: its largest value is 448, and 0x7f and 0xff are NaN.
#pragma once
#include "rows.h"

struct Fp8 {
  uint8_t bits;
};

// FP8 is read through fp16, whose exponent's bias is larger by 8. Values therefore read this many times too small.
constexpr float kFp8Scale = 256;

using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));

// Converts 2 * kLanes values, each sign-extended to 16 bits and shifted left by 7, to floats divided by kFp8Scale.
// That is exact, and none of them is a subnormal float.
ALWAYS_INLINE inline void widen_fp8(Shorts halves, Vec& first, Vec& last) {
  constexpr int16_t kTopExponentBit = 0x4000, kLastPlace = 0x80;
  // The shift left a copy of the sign in the exponent's top bit. This clears that bit for a number, and sets it for
  // NaN, which is the only value whose addition carries into it.
  halves ^= (halves + kLastPlace) & kTopExponentBit;
  first = load((const Fp16*)&halves), last = load((const Fp16*)&halves + kLanes);
}

ALWAYS_INLINE inline void load_fp8(const Fp8* p, Vec& first, Vec& last) {
  widen_fp8((Shorts)load_signed_bytes(p) << 7, first, last);
}

// Rounds to the nearest value, with ties to even. It saturates at 448, and keeps NaN.
inline void store(Fp8* p, Vec x) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  constexpr float kSmallestNormal = 0x1p-6f, kSubnormalRounder = 0x1p14f;  // The rounder's last place is 2^-9.
  const Vec size = smaller((Vec)((Bits)x & 0x7fffffff), splat(448));
  const Bits normal = (((Bits)size + 0x7ffff + ((Bits)size >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const Bits rounded = size < kSmallestNormal ? (Bits)(size + kSubnormalRounder) : normal;
  const Bytes bytes = __builtin_convertvector((x != x ? Bits{} + 0x7f : rounded) | ((Bits)x >> 24 & 0x80), Bytes);
  std::memcpy(p, &bytes, kLanes);
}
