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

// See Reader in stored_product.h.
class NarrowReader {
 public:
  static constexpr long kWords = 2, kBytes = kWords * kPanel * sizeof(float);
  static constexpr int kHeldRows = 0;

  NarrowReader() = default;
  NarrowReader(const uint8_t* panel, const Storage&) : from_(panel + kFloatHeaderBytes), is_fp16_(panel[0]) {}

  const uint8_t* position() const { return from_; }

  template <class Take>
  ALWAYS_INLINE void read(Take take) {
    is_fp16_ ? read_as<Fp16>(take) : read_as<float>(take);
  }

 private:
  template <class Weight, class Take>
  ALWAYS_INLINE void read_as(Take take) {
    const Weight* const weights = (const Weight*)from_;
    take(0, load(weights), load(weights + kLanes));
    take(1, load(weights + kPanel), load(weights + kPanel + kLanes));
    from_ += kWords * kPanel * sizeof(Weight);
  }

  const uint8_t* from_;
  bool is_fp16_;
};
