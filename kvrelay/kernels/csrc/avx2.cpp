// The kernels for processors with AVX2. bf16 is only a storage type here, widened in registers.
#include "calls.h"

#pragma GCC target("avx2,fma,f16c")  // Every processor with AVX2 has F16C.
#include <immintrin.h>

namespace {

constexpr long kLanes = 8;
template <class T>
constexpr int kTileRows = sizeof(T) == 2 ? 4 : 6;  // Converting bf16 leaves fewer registers for accumulators.

using Vec = float __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec splat_word(const void* p) { return _mm256_broadcast_ss((const float*)p); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline uint32_t true_lanes(Ints mask) { return _mm256_movemask_ps((Vec)mask); }
inline Vec nearest(Vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
inline Vec times_power_of_two(Vec x, Vec n) {
  Vec bounded = _mm256_min_ps(larger(n, splat(-127)), splat(128));  // These are the exponents of zero and infinity.
  return x * (Vec)(((Bits)_mm256_cvtps_epi32(bounded) + 127) << 23);
}

inline Vec load(const float* p) { return _mm256_loadu_ps(p); }
inline void store(float* p, Vec x) { _mm256_storeu_ps(p, x); }
inline Vec load(const Bf16* p) {
  return (Vec)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)) << 16);
}
inline void store(Bf16* p, Vec x) {
  Bits bits = (Bits)x;
  __m256i rounded = (__m256i)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);  // Round to nearest, ties to even.
  _mm_storeu_si128((__m128i*)p,
                   _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
}

inline Vec load(const Fp16* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
inline void store(Fp16* p, Vec x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Vec dot_pairs(Vec a, Vec b, Vec sum) {
  sum = fma((Vec)((Bits)a << 16), (Vec)((Bits)b << 16), sum);
  return fma((Vec)((Bits)a & 0xffff0000), (Vec)((Bits)b & 0xffff0000), sum);
}

inline Vec zip_low(Vec a, Vec b) { return __builtin_shuffle(a, b, Bits{0, 8, 1, 9, 2, 10, 3, 11}); }
inline Vec zip_high(Vec a, Vec b) { return __builtin_shuffle(a, b, Bits{4, 12, 5, 13, 6, 14, 7, 15}); }

// These three functions work within each 16-byte run of a vector.
inline Bits look_up_bytes(Bits table, Bits at) { return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)at); }
inline Bits zip_bytes_low(Bits a, Bits b) { return (Bits)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
inline Bits zip_bytes_high(Bits a, Bits b) { return (Bits)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }

constexpr Bits kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

// These interleave like zip_low and zip_high, but on 16-bit elements.
template <int Runs>
inline Vec zip_halves(__m256i a, __m256i b) {
  return (Vec)_mm256_permute2x128_si256(_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b), Runs);
}
inline Vec zip_halves_low(Vec a, Vec b) { return zip_halves<0x20>((__m256i)a, (__m256i)b); }
inline Vec zip_halves_high(Vec a, Vec b) { return zip_halves<0x31>((__m256i)a, (__m256i)b); }

#include "attention.h"
#include "linear.h"
#include "sample.h"

template <class T>
constexpr KernelSet kKernels = {linear<T>, store_state<T>, attend<T>, pack<T>, weight_row<T>, sample};

}  // namespace

const KernelSet kAvx2Kernels[2] = {kKernels<float>, kKernels<Bf16>};
