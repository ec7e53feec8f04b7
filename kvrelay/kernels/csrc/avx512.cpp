// The kernels for processors with AVX-512 and its bf16 dot product.
#include "calls.h"

#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,fma")
#include <immintrin.h>

namespace {

constexpr long kLanes = 16;
template <class T>
constexpr int kTileRows = 12;  // 24 of the 32 registers are accumulators.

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
inline void store(Bf16* p, Vec x) { _mm256_storeu_si256((__m256i*)p, (__m256i)_mm512_cvtneps_pbh(x)); }

inline Vec load(const Fp16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
inline void store(Fp16* p, Vec x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Vec dot_pairs(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

inline Vec zip_low(Vec a, Vec b) {
  return __builtin_shuffle(a, b, Bits{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23});
}
inline Vec zip_high(Vec a, Vec b) {
  return __builtin_shuffle(a, b, Bits{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31});
}

// These three functions work within each 16-byte run of a vector.
inline Bits look_up_bytes(Bits table, Bits at) { return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)at); }
inline Bits zip_bytes_low(Bits a, Bits b) { return (Bits)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
inline Bits zip_bytes_high(Bits a, Bits b) { return (Bits)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }

constexpr Bits kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// These interleave like zip_low and zip_high, but on 16-bit elements.
inline Vec zip_halves(Bits at, Vec a, Vec b) {
  return (Vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(at | (at + 32) << 16), (__m512i)b);
}
inline Vec zip_halves_low(Vec a, Vec b) { return zip_halves(kLaneIndex, a, b); }
inline Vec zip_halves_high(Vec a, Vec b) { return zip_halves(kLaneIndex + 16, a, b); }

#include "attention.h"
#include "linear.h"
#include "sample.h"

template <class T>
constexpr KernelSet kKernels = {linear<T>, store_state<T>, attend<T>, pack<T>, weight_row<T>, sample};

}  // namespace

const KernelSet kAvx512Kernels[2] = {kKernels<float>, kKernels<Bf16>};
