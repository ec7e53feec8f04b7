// The primitives that all AVX-512 kernel sets share. The including file defines how a vector is stored as bf16.
#pragma once

constexpr long kLanes = 16;
constexpr int kTileRows = 12;  // 24 of the 32 registers are accumulators.
constexpr int kDecodingRows = 12;
constexpr long kChunkWords = 512;
constexpr long kGroupRows = 192;  // A chunk of this many rows, and their sums, stay in a 1 MiB L2 cache.

constexpr int kIntegerRows = 8;
constexpr long kIntegerPrefetchBytes = 2048;
constexpr bool kBuildsVnni = true;

using Vec = float __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec splat_word(const void* p) { return (Vec)_mm512_set1_epi32(*(const int*)p); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline uint32_t true_lanes(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
inline Vec nearest(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
inline Vec times_power_of_two(Vec x, Vec n) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, splat(-126), _CMP_NLT_UQ), x, n);
}

inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline void store(float* p, Vec x) { _mm512_storeu_ps(p, x); }
inline Vec load(const Bf16* p) {
  return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)) << 16);
}

inline Vec load(const Fp16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
inline void store(Fp16* p, Vec x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// Loads 2 * kLanes bytes, and sign-extends each to 16 bits.
inline Bits load_signed_bytes(const void* p) {
  return (Bits)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)p));
}

inline Vec multiply_add(float, Vec a, Vec b, Vec sum) { return fma(a, b, sum); }

inline Ints load(const int8_t* p) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)); }
inline void store(int16_t* p, Ints x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16((__m512i)x)); }
inline void store(int8_t* p, Ints x) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8((__m512i)x)); }

// avx2.cpp describes these three.
inline Ints add_halves(Ints x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi32(0x10001)); }

template <bool Vnni>
inline Ints add_short_products(Ints a, Ints b, Ints sum) {
  if constexpr (Vnni)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));
  return sum;
}

template <bool Vnni>
inline Ints add_byte_products(Ints a, Ints b, Ints sum) {
  if constexpr (Vnni)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(_mm512_maddubs_epi16((__m512i)a, (__m512i)b)));
  return sum;
}

// Returns a vector whose i-th 16-byte run is the four words at `p + i * stride`.
inline Vec load_runs(const float* p, long stride) {
  Vec runs = _mm512_broadcast_f32x4(_mm_loadu_ps(p));
#pragma GCC unroll 3
  for (int i = 1; i < 4; ++i) runs = _mm512_mask_broadcast_f32x4(runs, 0xf << 4 * i, _mm_loadu_ps(p + i * stride));
  return runs;
}
inline Vec load_runs(const Fp16* p, long stride) {
  auto run = [=](long i) { return *(const int64_t*)(p + i * stride); };
  return _mm512_cvtph_ps(_mm256_set_epi64x(run(3), run(2), run(1), run(0)));
}

// These functions work within each 16-byte run of a vector.
inline Vec zip_words_low(Vec a, Vec b) { return _mm512_unpacklo_ps(a, b); }
inline Vec zip_words_high(Vec a, Vec b) { return _mm512_unpackhi_ps(a, b); }
inline Bits look_up_bytes(Bits table, Bits at) { return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)at); }
inline Bits zip_bytes_low(Bits a, Bits b) { return (Bits)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
inline Bits zip_bytes_high(Bits a, Bits b) { return (Bits)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }

constexpr Bits kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
