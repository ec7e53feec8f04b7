// Compresses ("squeezes") bf16 panels losslessly to about 12 bits a weight, which speeds up memory-bound decode.
//
// A weight's high byte is its sign and its class, which is the top seven bits of its exponent. Nearly all of a panel's
// weights fall in eight adjacent classes, so a four-bit code can replace that byte. A group is two words of a panel. It
// is stored as one vector of codes and two of low bytes, or uncompressed if any weight is outside those classes.
//
// A squeezed panel starts with a header of 32-bit numbers: its lowest class, the byte offset of its first group, the
// offset of each uncompressed group, and 0.
#pragma once
#include "multiply.h"

constexpr long kVectorBytes = 4 * kLanes, kGroupWeights = 4 * kPanel;
constexpr int kClasses = 8;

struct ClassRange {
  int lowest, highest;
  bool within(int base) const { return lowest >= base && highest < base + kClasses; }
};

inline ClassRange classes_of(const uint16_t* group) {
  uint16_t lowest = 0x7fff, highest = 0;
  for (long i = 0; i < kGroupWeights; ++i) {
    const uint16_t size = group[i] & 0x7fff;
    lowest = std::min(lowest, size), highest = std::max(highest, size);
  }
  return {lowest >> 8, highest >> 8};
}

// Returns the lowest class of the eight-class range that covers the most groups.
inline int best_base(const std::vector<ClassRange>& ranges) {
  long suited[128] = {};
  for (ClassRange range : ranges)
    for (int base = std::max(0, range.highest - kClasses + 1); base <= range.lowest; ++base) ++suited[base];
  return std::max_element(suited, suited + 128 - kClasses + 1) - suited;
}

// zip_bytes works within 16 bytes, so each such run holds eight weights of a word's first vector, then its second's.
inline void squeeze_group(const uint16_t* __restrict group, int base, uint8_t* __restrict to) {
  uint16_t ordered[2][kVectorBytes];
  for (long word = 0; word < 2; ++word)
    for (long run = 0; run < kVectorBytes / 16; ++run)
      for (long half = 0; half < 2; ++half)
        std::memcpy(ordered[word] + run * 16 + half * 8, group + (word * 2 + half) * 2 * kLanes + run * 8, 16);
  auto code = [base](uint16_t weight) { return (weight >> 15 << 3) | (((weight >> 8) - base) & 7); };
  for (long i = 0; i < kVectorBytes; ++i) {
    to[i] = code(ordered[0][i]) | code(ordered[1][i]) << 4;
    to[kVectorBytes + i] = ordered[0][i];
    to[2 * kVectorBytes + i] = ordered[1][i];
  }
}

// Returns the squeezed size. `to` is zeroed memory of that size, or null to learn it.
inline long squeeze_panel(const uint16_t* panel, long groups, uint8_t* to) {
  std::vector<ClassRange> ranges(groups);
  for (long group = 0; group < groups; ++group) ranges[group] = classes_of(panel + group * kGroupWeights);
  const int base = best_base(ranges);
  const long misfits = std::count_if(ranges.begin(), ranges.end(), [=](auto range) { return !range.within(base); });
  long size = round_up((3 + misfits) * sizeof(uint32_t), 64);
  uint32_t* header = (uint32_t*)to;
  if (to) *header++ = base, *header++ = size;
  for (long group = 0; group < groups; ++group, panel += kGroupWeights) {
    const bool fits = ranges[group].within(base);
    if (to && fits) squeeze_group(panel, base, to + size);
    if (to && !fits) {
      *header++ = size;
      std::memcpy(to + size, panel, 4 * kVectorBytes);
    }
    size += (fits ? 3 : 4) * kVectorBytes;
  }
  return size;
}

// See Reader in stored_product.h.
class SqueezedReader {
 public:
  static constexpr long kWords = 4 / kPerWord<Operand<Bf16>>, kBytes = 3 * kVectorBytes;
  static constexpr int kHeldRows = 0;

  SqueezedReader() = default;
  SqueezedReader(const uint8_t* panel, const Storage&) : panel_(panel) {
    const uint32_t* const header = (const uint32_t*)panel;
    const Bits run = kLaneIndex % 4;  // The lookup table repeats every 16 bytes.
    high_bytes_ = 0x03020100 + 0x04040404 * (run % 2) + 0x80808080 * (run / 2) + 0x01010101u * header[0];
    from_ = panel + header[1];
    offsets_ = header + 2;
    uncompressed_ = panel + *offsets_;
  }

  const uint8_t* position() const { return from_; }

  template <class Take>
  ALWAYS_INLINE void read(Take take) {
    read_pairs([&](long word, Vec first, Vec last) ALWAYS_INLINE {
      if constexpr (kHasBf16Dot) return take(word, first, last);
      take(2 * word, widen_even(first), widen_even(last));
      take(2 * word + 1, widen_odd(first), widen_odd(last));
    });
  }

  // Reads one group as two words of bf16 pairs, whatever the operand type is.
  template <class Take>
  ALWAYS_INLINE void read_pairs(Take take) {
    const float* const from = (const float*)from_;
    if (__builtin_expect(from_ == uncompressed_, 0)) {
      take(0, load(from), load(from + kLanes));
      take(1, load(from + 2 * kLanes), load(from + 3 * kLanes));
      from_ += 4 * kVectorBytes;
      uncompressed_ = panel_ + *++offsets_;
      return;
    }
#pragma GCC unroll 2
    for (long word = 0; word < 2; ++word) {
      const Bits high = look_up_bytes(high_bytes_, (Bits)load(from) >> 4 * word & 0x0f0f0f0f);
      const Bits low = (Bits)load(from + (1 + word) * kLanes);
      take(word, (Vec)zip_bytes_low(low, high), (Vec)zip_bytes_high(low, high));
    }
    from_ += kBytes;
  }

 private:
  Bits high_bytes_;
  const uint8_t *panel_, *from_, *uncompressed_;
  const uint32_t* offsets_;
};
