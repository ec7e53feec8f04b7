// The stored format of a quantized panel. vector_panels.py writes it.
//
// A panel is a sequence of groups along the reduction axis, which is padded to a multiple of kColumnMultiple. A group
// holds a scale for each of the kPanel outputs, then an int8 zero for each if the layer has zeros, then its values.
// The values are stored word by word. A word holds, for each output in turn, two FP8, two int8 or eight 4-bit values.
#pragma once
#include "fp8.h"
#include "multiply.h"

constexpr long kColumnMultiple = 32;
constexpr int8_t kDoubledE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Describes the scales and zeros at the start of a group.
class GroupHeader {
 public:
  GroupHeader() = default;
  explicit GroupHeader(const Storage& storage)
      : dtype_(storage.scale_dtype),
        zeros_offset_(kPanel * (dtype_ == kFloat32 ? 4 : dtype_ == kExponentScale ? 1 : 2)),
        bytes_(zeros_offset_ + (storage.has_zeros ? kPanel : 0)) {}

  long bytes() const { return bytes_; }
  bool has_zeros() const { return bytes_ > zeros_offset_; }

  // These two read the kLanes outputs that begin with `first`.
  ALWAYS_INLINE Vec scales(const uint8_t* group, long first) const {
    if (dtype_ == kBfloat16) return load((const Bf16*)group + first);
    if (dtype_ == kFloat16) return load((const Fp16*)group + first);
    if (dtype_ == kFloat32) return load((const float*)group + first);
    const Bits exponents = (Bits)load((const int8_t*)group + first) << 24 >> 1;
    return larger((Vec)exponents, splat(0x1p-127f));  // The lowest exponent stands for a subnormal float.
  }
  ALWAYS_INLINE Ints zeros(const uint8_t* group, long first) const {
    return load((const int8_t*)group + zeros_offset_ + first);
  }

 private:
  long dtype_, zeros_offset_, bytes_;
};

// Writes the two columns of a word of FP8 as fp16, each divided by kFp8Scale. It reads NaN as 480.
ALWAYS_INLINE inline void split_fp8_word(const uint8_t* word, Fp16 (*columns)[kPanel]) {
  constexpr int16_t kFp8Bits = ~0x407f;  // The sign, four bits of the exponent and three of the fraction.
  const Shorts pairs = (Shorts)load((const float*)word);
  store((float*)columns[0], (Vec)(pairs << 8 >> 1 & kFp8Bits));
  store((float*)columns[1], (Vec)(pairs >> 1 & kFp8Bits));
}

// See Reader in stored_product.h. This one dequantizes to the operand type `X`.
template <class X>
class Fp8Reader {
 public:
  static constexpr long kColumns = 4, kWords = kColumns / kPerWord<X>, kBytes = kColumns * kPanel;
  static constexpr int kHeldRows = 1;

  Fp8Reader() = default;
  Fp8Reader(const uint8_t* panel, const Storage& storage) : storage_(&storage), from_(panel), group_end_(panel) {}

  const uint8_t* position() const { return from_; }

  template <class Take>
  ALWAYS_INLINE void read(Take take) {
    if (__builtin_expect(from_ == group_end_, 0)) begin_group();
    // Converting fp16 from memory is faster than extracting half of a register first.
    alignas(64) Fp16 halves[kColumns][kPanel];
    split_fp8_word(from_, halves), split_fp8_word(from_ + 2 * kPanel, halves + 2);
    asm("" : "+m"(halves));
    from_ += kBytes;
    auto word_at = [&](long word, long first, Vec scales) ALWAYS_INLINE {
      if constexpr (kIsBf16<X>)
        return pair_rounded(X{}, load(halves[2 * word] + first) * scales, load(halves[2 * word + 1] + first) * scales);
      else
        return load(halves[word] + first) * scales;
    };
#pragma GCC unroll 4
    for (long word = 0; word < kWords; ++word)
      take(word, word_at(word, 0, first_scales_), word_at(word, kLanes, last_scales_));
  }

 private:
  ALWAYS_INLINE void begin_group() {
    const GroupHeader header(*storage_);
    first_scales_ = header.scales(from_, 0) * kFp8Scale, last_scales_ = header.scales(from_, kLanes) * kFp8Scale;
    from_ += header.bytes();
    group_end_ = from_ + storage_->group * kPanel;
  }

  Vec first_scales_, last_scales_;
  const Storage* storage_;
  const uint8_t *from_, *group_end_;
};

// Writes the dequantized weights of one output of an ungated layer, for each of its columns.
inline void dequantize_row(const LinearCall& call, long output, float* to) {
  const Storage& storage = call.storage;
  const GroupHeader header(storage);
  const long place = output % kPanel;
  const bool has_nibbles = storage.kind == kInt4 || storage.kind == kMxfp4;
  const uint8_t* from = call.panels[output / kPanel];
  for (long first = 0; first < storage.columns; first += storage.group, to += storage.group) {
    const long count = std::min(storage.group, storage.columns - first), half = place / kLanes * kLanes;
    const float scale = header.scales(from, half)[place % kLanes];
    const int zero = header.has_zeros() ? header.zeros(from, half)[place % kLanes] : storage.kind == kInt4 ? 8 : 0;
    from += header.bytes();
    for (long i = 0; i < count; ++i)
      if (storage.kind == kInt8) {
        to[i] = ((int8_t)from[(i / 2 * kPanel + place) * 2 + i % 2] - zero) * scale;
      } else if (has_nibbles) {
        const int code = ((const uint32_t*)from)[i / 8 * kPanel + place] >> i % 8 * 4 & 15;
        to[i] = (storage.kind == kInt4 ? code - zero : kDoubledE2M1[code] * 0.5f) * scale;
      } else {
        Fp16 columns[2][kPanel];
        split_fp8_word(from + i / 2 * 2 * kPanel, columns);
        to[i] = load(columns[i % 2] + half)[place % kLanes] * kFp8Scale * scale;
      }
    from += storage.group * kPanel / (has_nibbles ? 2 : 1);
  }
}
