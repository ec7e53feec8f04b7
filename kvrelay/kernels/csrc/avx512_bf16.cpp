// The bf16 kernels for processors with AVX-512 and its bf16 dot product, with and without AMX.
#include "calls.h"

#if BUILDS_AMX
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,fma,amx-tile,amx-bf16")
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,fma")
#endif
#include <immintrin.h>

namespace {

#include "avx512.h"

constexpr bool kHasBf16Dot = true;

inline void store(Bf16* p, Vec x) { _mm256_storeu_si256((__m256i*)p, (__m256i)_mm512_cvtneps_pbh(x)); }
inline Vec multiply_add(Bf16, Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// Makes a word of each of the 32 columns at `even` and the same column at `odd`, which may be null for zeros.
inline void pair_rows(const Bf16* even, const Bf16* odd, Vec& first, Vec& last) {
  const __m512i a = (__m512i)load((const float*)even), b = (__m512i)(odd ? load((const float*)odd) : Vec{});
  const Bits at = kLaneIndex | (kLaneIndex + 32) << 16;
  first = (Vec)_mm512_permutex2var_epi16(a, (__m512i)at, b);
  last = (Vec)_mm512_permutex2var_epi16(a, (__m512i)(at + 0x100010), b);
}

// Rounds two vectors to bf16, and makes a word of each lane's two values.
inline Vec pair_rounded(Bf16, Vec even, Vec odd) {
  const __m512i both = (__m512i)_mm512_cvtne2ps_pbh(odd, even);
  return (Vec)_mm512_permutexvar_epi16((__m512i)(kLaneIndex | (kLaneIndex + 16) << 16), both);
}

#include "kernel_set.h"
#if BUILDS_AMX
#include "amx.h"
#endif

}  // namespace

const KernelSet kAvx512Bf16Kernels = kKernels<Bf16>;
#if BUILDS_AMX
const KernelSet kAmxKernels = kKernels<Bf16, AmxProduct>;
#else
const KernelSet kAmxKernels = {};
#endif
