// Stores a float panel as float16 if that holds all of its weights exactly. A float16 checkpoint then runs in float32
// without doubling the memory that its weights take, or the bytes that a decode step reads.
//
// A float panel starts with a header of one cache line, whose first byte says whether the weights are float16.
#pragma once
#include "multiply.h"

constexpr long kFloatHeaderBytes = 64;

inline bool fits_fp16(const float* weights, long count) {
  for (long i = 0; i < count; i += kLanes) {
    Fp16 narrowed[kLanes];
    store(narrowed, load(weights + i));
    const Vec restored = load(narrowed);
    if (std::memcmp(&restored, weights + i, sizeof restored)) return false;
  }
  return true;
}

// Returns the stored size. `to` is zeroed memory of that size, or null.
inline long narrow_panel(const float* panel, long words, uint8_t* to) {
  const long count = words * kPanel;
  const bool fp16 = fits_fp16(panel, count);
  if (to) {
    to[0] = fp16;
    uint8_t* const weights = to + kFloatHeaderBytes;
    fp16 ? convert(panel, (Fp16*)weights, count) : convert(panel, (float*)weights, count);
  }
  return kFloatHeaderBytes + count * (fp16 ? sizeof(Fp16) : sizeof(float));
}

// Calls `use` with a pointer to a stored panel's weights, of the type that they are stored in.
template <class Use>
inline void with_weights(const uint8_t* stored, Use use) {
  const uint8_t* const weights = stored + kFloatHeaderBytes;
  stored[0] ? use((const Fp16*)weights) : use((const float*)weights);
}
