// The kernels for processors with AVX2. bf16 is only a storage type here, widened in registers.
#include "calls.h"

#pragma GCC target("avx2,fma,f16c")  // Every processor with AVX2 has F16C.
#include <immintrin.h>

namespace {

constexpr long kLanes = 8;
constexpr bool kHasBf16Dot = false;
constexpr int kTileRows = 6;        // 12 of the 16 registers are accumulators.
constexpr int kDecodingRows = 4;    // Decoding stored weights leaves fewer registers for accumulators.
constexpr long kChunkWords = 288;   // A decoded chunk of a panel takes about half of a 32 KiB L1 cache.
constexpr long kGroupRows = 130;    // Two chunks of this many rows, and their sums, stay in a 512 KiB L2 cache.

constexpr int kIntegerRows = 6;
constexpr long kIntegerPrefetchBytes = 512;  // On Zen 3, prefetching further ahead lowers the bandwidth.
constexpr bool kBuildsVnni = BUILDS_AVX_VNNI;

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

// Loads 2 * kLanes bytes, and sign-extends each to 16 bits.
inline Bits load_signed_bytes(const void* p) { return (Bits)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)); }

// This form keeps each sum in its register. With the intrinsic, g++ moves them around when registers are scarce.
inline Vec multiply_add(float, Vec a, Vec b, Vec sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

inline Ints load(const int8_t* p) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
inline __m128i to_shorts(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
inline void store(int16_t* p, Ints x) { _mm_storeu_si128((__m128i*)p, to_shorts(x)); }
inline void store(int8_t* p, Ints x) { _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(to_shorts(x), to_shorts(x))); }

// Returns the sum of the two int16 in each word.
inline Ints add_halves(Ints x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }

// Adds the two products of int16 in each word to `sum`. As assembly, VNNI needs no compilation unit of its own.
template <bool Vnni>
inline Ints add_short_products(Ints a, Ints b, Ints sum) {
  if constexpr (Vnni)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  else
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}

// Adds the four products of unsigned `a` and signed `b` in each word to `sum`. Without VNNI, each half of the word
// gets its own two products.
template <bool Vnni>
inline Ints add_byte_products(Ints a, Ints b, Ints sum) {
  if constexpr (Vnni)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  else
    asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16((__m256i)a, (__m256i)b)));
  return sum;
}

// Returns a vector whose i-th 16-byte run is the four words at `p + i * stride`.
inline Vec load_runs(const float* p, long stride) { return _mm256_loadu2_m128(p + stride, p); }
inline Vec load_runs(const Fp16* p, long stride) {
  return _mm256_cvtph_ps(_mm_set_epi64x(*(const int64_t*)(p + stride), *(const int64_t*)p));
}

// These functions work within each 16-byte run of a vector.
inline Vec zip_words_low(Vec a, Vec b) { return _mm256_unpacklo_ps(a, b); }
inline Vec zip_words_high(Vec a, Vec b) { return _mm256_unpackhi_ps(a, b); }
inline Bits look_up_bytes(Bits table, Bits at) { return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)at); }
inline Bits zip_bytes_low(Bits a, Bits b) { return (Bits)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
inline Bits zip_bytes_high(Bits a, Bits b) { return (Bits)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }

constexpr Bits kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

#include "kernel_set.h"

}  // namespace

const KernelSet kAvx2Kernels[] = {kKernels<float>, kKernels<Bf16>, kKernels<Fp16>};
