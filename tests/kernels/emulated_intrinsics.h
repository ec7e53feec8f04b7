// The AVX-512, VNNI and AMX instructions that the kernels use, in plain C++ for a processor with AVX2. See emulate.py.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

// This converts to and from any vector type of 64 bytes.
union Register {
  float f32[16];
  uint32_t u32[16];
  uint16_t u16[32];
  uint8_t u8[64];

  Register() : u8{} {}
  template <class Vector>
  Register(Vector from) : u8{} {
    std::memcpy(u8, &from, sizeof from);
  }
};

template <class Vector, class Fill>
__attribute__((noinline)) Vector build(int count, Fill fill) {
  Register r;
  for (int i = 0; i < count; ++i) fill(r, i);
  Vector to;
  std::memcpy(&to, r.u8, sizeof to);
  return to;
}

// This defines an intrinsic whose result has `value` in each element `i`.
#define EMULATE(Vector, name, parameters, element, value)                    \
  __attribute__((noinline)) inline Vector name parameters {                  \
    return build<Vector>(sizeof(Vector) / sizeof(Register{}.element[0]),     \
                         [&](Register& r, int i) { r.element[i] = value; }); \
  }

inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
inline float from_bf16(uint16_t bits) { return flushed(Register((uint32_t)bits << 16).f32[0]); }
inline uint16_t to_bf16(float x) {
  const uint32_t bits = Register(flushed(x)).u32[0];
  return std::isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float add_product(uint16_t a, uint16_t b, float sum) {
  return flushed(std::fma(from_bf16(a), from_bf16(b), flushed(sum)));
}

using R = Register;
EMULATE(__m512, set1_ps, (float x), f32, x)
EMULATE(__m512i, set1_epi32, (int x), u32, x)
EMULATE(__m512, loadu_ps, (const float* p), u8, ((const uint8_t*)p)[i])
EMULATE(__m512, fmadd_ps, (R a, R b, R c), f32, std::fma(a.f32[i], b.f32[i], c.f32[i]))
EMULATE(__m512, max_ps, (R a, R b), f32, a.f32[i] > b.f32[i] ? a.f32[i] : b.f32[i])
EMULATE(__m512, min_ps, (R a, R b), f32, a.f32[i] < b.f32[i] ? a.f32[i] : b.f32[i])
EMULATE(__m512, roundscale_ps, (R a, int), f32, std::nearbyint(a.f32[i]))
EMULATE(__m512, maskz_scalef_ps, (int mask, R a, R n), f32, mask >> i & 1 ? a.f32[i] * std::exp2((double)n.f32[i]) : 0)
EMULATE(__m512, broadcast_f32x4, (R a), u32, a.u32[i % 4])
EMULATE(__m512, mask_broadcast_f32x4, (R old, int mask, R a), u32, mask >> i & 1 ? a.u32[i % 4] : old.u32[i])
EMULATE(__m512i, cvtepu16_epi32, (R a), u32, a.u16[i])
EMULATE(__m512i, cvtepi8_epi16, (R a), u16, (int8_t)a.u8[i])
EMULATE(__m256i, cvtepi32_epi16, (R a), u16, a.u32[i])
EMULATE(__m256i, cvtneps_pbh, (R a), u16, to_bf16(a.f32[i]))
EMULATE(__m512, cvtph_ps, (R a), f32, _cvtsh_ss(a.u16[i]))
EMULATE(__m256i, cvtps_ph, (R a, int), u16, _cvtss_sh(a.f32[i], _MM_FROUND_TO_NEAREST_INT))
EMULATE(__m512, unpacklo_ps, (R a, R b), u32, (i % 2 ? b : a).u32[i / 4 * 4 + i % 4 / 2])
EMULATE(__m512, unpackhi_ps, (R a, R b), u32, (i % 2 ? b : a).u32[i / 4 * 4 + i % 4 / 2 + 2])
EMULATE(__m512i, unpacklo_epi8, (R a, R b), u8, (i % 2 ? b : a).u8[i / 16 * 16 + i % 16 / 2])
EMULATE(__m512i, unpackhi_epi8, (R a, R b), u8, (i % 2 ? b : a).u8[i / 16 * 16 + i % 16 / 2 + 8])
EMULATE(__m512i, shuffle_epi8, (R a, R at), u8, at.u8[i] & 128 ? 0 : a.u8[i / 16 * 16 + at.u8[i] % 16])
EMULATE(__m512i, permutex2var_epi16, (R a, R at, R b), u16, (at.u16[i] & 32 ? b : a).u16[at.u16[i] % 32])
EMULATE(__m512, dpbf16_ps, (R sum, R a, R b), f32,
        add_product(a.u16[2 * i], b.u16[2 * i], add_product(a.u16[2 * i + 1], b.u16[2 * i + 1], sum.f32[i])))
EMULATE(__m512i, cvtepi8_epi32, (R a), u32, (int8_t)a.u8[i])
EMULATE(__m128i, cvtepi32_epi8, (R a), u8, a.u32[i])
EMULATE(__m512i, cvtne2ps_pbh, (R high, R low), u16, to_bf16((i < 16 ? low : high).f32[i % 16]))
EMULATE(__m512i, permutexvar_epi16, (R at, R a), u16, a.u16[at.u16[i] % 32])

// These two sum the products that belong to element `i` of a result twice as wide as the operands' elements.
inline uint32_t short_products(const R& a, const R& b, int i) {
  return (long)(int16_t)a.u16[2 * i] * (int16_t)b.u16[2 * i] + (int16_t)a.u16[2 * i + 1] * (int16_t)b.u16[2 * i + 1];
}
inline int byte_products(const R& a, const R& b, int i) {
  return a.u8[2 * i] * (int8_t)b.u8[2 * i] + a.u8[2 * i + 1] * (int8_t)b.u8[2 * i + 1];
}

EMULATE(__m512i, madd_epi16, (R a, R b), u32, short_products(a, b, i))
EMULATE(__m512i, maddubs_epi16, (R a, R b), u16, std::clamp(byte_products(a, b, i), -32768, 32767))

// The kernels write these instructions as assembly. VNNI comes in both widths.
#define EMULATE_ANY_WIDTH(name, parameters, element, value) \
  template <class Vector>                                   \
  EMULATE(Vector, name, parameters, element, value)
EMULATE_ANY_WIDTH(vpaddd, (Vector sum, R a), u32, sum[i] + a.u32[i])
EMULATE_ANY_WIDTH(vpaddw, (Vector sum, R a), u16, (sum[i / 2] >> i % 2 * 16) + (uint32_t)a.u16[i])
EMULATE_ANY_WIDTH(vpdpwssd, (Vector sum, R a, R b), u32, sum[i] + short_products(a, b, i))
EMULATE_ANY_WIDTH(vpdpbusd, (Vector sum, R a, R b), u32,
                  sum[i] + byte_products(a, b, 2 * i) + byte_products(a, b, 2 * i + 1))

inline void storeu_ps(float* p, R a) { std::memcpy(p, a.u8, 64); }

inline int movepi32_mask(R a) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a.u32[i] >> 31) << i;
  return mask;
}

inline int cmp_ps_mask(R a, R b, int predicate) {
  if (predicate != _CMP_NLT_UQ) std::abort();
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= !(a.f32[i] < b.f32[i]) << i;
  return mask;
}

// Only tiles of 16 rows of 64 bytes are emulated. Like the processor, this faults on a tile that is not configured.
inline thread_local Register tile_registers[8][16];
inline thread_local bool is_configured = false;

inline Register* tile(int index) {
  if (!is_configured) std::abort();
  return tile_registers[index];
}

inline void tile_loadconfig(const void* config) {
  Register expected;
  expected.u8[0] = 1;
  for (int i = 0; i < 8; ++i) expected.u16[8 + i] = 64, expected.u8[48 + i] = 16;
  is_configured = !std::memcmp(config, expected.u8, 64);
}

inline void tile_zero(int index) {
  for (int row = 0; row < 16; ++row) tile(index)[row] = Register();
}

inline void tile_loadd(int index, const void* from, long stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(tile(index)[row].u8, (const char*)from + row * stride, 64);
}

inline void tile_stored(int index, void* to, long stride) {
  for (int row = 0; row < 16; ++row) std::memcpy((char*)to + row * stride, tile(index)[row].u8, 64);
}

inline void tile_dpbf16ps(int sums, int left, int right) {
  Register *const c = tile(sums), *const a = tile(left), *const b = tile(right);
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < 16; ++column) {
      float halves[2] = {};
      for (int k = 0; k < 32; ++k)
        halves[k % 2] = add_product(a[row].u16[k], b[k / 2].u16[2 * column + k % 2], halves[k % 2]);
      c[row].f32[column] = flushed(c[row].f32[column] + (halves[0] + halves[1]));
    }
}

inline void tile_stream_loadd(int index, const void* from, long stride) { tile_loadd(index, from, stride); }
inline void tile_release() { is_configured = false; }

}  // namespace emulated
