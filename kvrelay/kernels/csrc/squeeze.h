// Compresses ("squeezes") bf16 panels losslessly to about 12 bits a weight, which speeds up memory-bound decode.
//
// A weight's high byte is its sign and its class, which is the top seven bits of its exponent. Nearly all of a panel's
// weights fall in eight adjacent classes, so a four-bit code can replace that byte. A group is two words of a panel. It
// is stored as one vector of codes and two of low bytes, or uncompressed if any weight is outside those classes.
//
// A squeezed panel's header has its lowest class in one byte, and then a bit per group that marks it as uncompressed.
#pragma once
#include "multiply.h"

constexpr long kVectorBytes = 4 * kLanes, kGroupWeights = 4 * kPanel;
constexpr int kClasses = 8;

inline long header_bytes(long groups) { return round_up(1 + ceil_div(groups, 8), 64); }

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
  long size = header_bytes(groups);
  if (to) to[0] = base;
  for (long group = 0; group < groups; ++group, panel += kGroupWeights) {
    const bool fits = ranges[group].within(base);
    if (to && fits) squeeze_group(panel, base, to + size);
    if (to && !fits) {
      to[1 + group / 8] |= 1 << group % 8;
      std::memcpy(to + size, panel, 4 * kVectorBytes);
    }
    size += (fits ? 3 : 4) * kVectorBytes;
  }
  return size;
}

// Calls `take(word, first columns, last columns)` for each word of a squeezed panel, in order.
template <class Take>
__attribute__((always_inline)) inline void expand(const uint8_t* panel, long words, Take take) {
  const Bits run = kLaneIndex % 4;  // The lookup table repeats every 16 bytes.
  const Bits high_bytes = 0x03020100 + 0x04040404 * (run % 2) + 0x80808080 * (run / 2) + 0x01010101u * panel[0];
  const float* from = (const float*)(panel + header_bytes(words / 2));
  for (long word = 0; word < words; word += 2) {
    for (long line = 0; line < 3 * kLanes; line += 16) prefetch(from + kPrefetchWords + line);
    if (__builtin_expect(panel[1 + word / 16] >> word / 2 % 8 & 1, 0)) {
      take(word, load(from), load(from + kLanes));
      take(word + 1, load(from + 2 * kLanes), load(from + 3 * kLanes));
      from += 4 * kLanes;
      continue;
    }
#pragma GCC unroll 2
    for (long i = 0; i < 2; ++i) {
      const Bits high = look_up_bytes(high_bytes, (Bits)load(from) >> 4 * i & 0x0f0f0f0f);
      const Bits low = (Bits)load(from + (1 + i) * kLanes);
      take(word + i, (Vec)zip_bytes_low(low, high), (Vec)zip_bytes_high(low, high));
    }
    from += 3 * kLanes;
  }
}

// Multiplies like multiply_tile, on a squeezed panel. With `Keep`, leaves the expanded panel in `kept` for later rows.
template <bool Keep, int Rows = kTileRows<Bf16>>
void multiply_squeezed(long rows, const Bf16* x, long stride, const uint8_t* panel, long words, float* y, float* kept) {
  if constexpr (Rows > 1 && !Keep)
    if (rows < Rows) return multiply_squeezed<Keep, Rows - 1>(rows, x, stride, panel, words, y, kept);
  Vec sums[Rows][2] = {};
  expand(panel, words, [&](long word, Vec first, Vec last) __attribute__((always_inline)) {
    if constexpr (Keep) store(kept + word * kPanel, first), store(kept + word * kPanel + kLanes, last);
    add_word<Bf16, Rows>(x + 2 * word, stride, first, last, sums);
  });
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) store(y + i * kLanes, sums[i / 2][i % 2]);
}
