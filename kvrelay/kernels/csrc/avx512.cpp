// The kernels for processors with AVX-512. bf16 is only a storage type here, widened in registers.
#include "calls.h"

#pragma GCC target("avx512f,avx512bw,avx512vl,avx512dq,fma")
#include <immintrin.h>

namespace {

#include "avx512.h"

constexpr bool kHasBf16Dot = false;

inline void store(Bf16* p, Vec x) {
  Bits bits = (Bits)x;
  Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;  // Round to nearest, ties to even.
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16((__m512i)rounded));
}

#include "kernel_set.h"

}  // namespace

const KernelSet kAvx512Kernels[] = {kKernels<float>, kKernels<Bf16>, kKernels<Fp16>};
