// The matrix product that both the linear layers and attention use.
//
// Its operands are bf16 where the processor has a bf16 dot product, and float otherwise. A word is 32 bits of the
// reduction axis: one float, or two bf16. A panel holds kPanel columns, word by word, so that the product reads it
// sequentially. Every output is summed in word order however many rows there are, so a token's result does not depend
// on its batch.
#pragma once
#include "rows.h"

constexpr long kPanel = 2 * kLanes;

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

// The type in which a model of dtype T is multiplied.
template <class T>
using Operand = std::conditional_t<kHasBf16Dot && kIsBf16<T>, Bf16, float>;

template <class T>
constexpr long kPerWord = 4 / sizeof(T);

// Prefetches into the outer caches only. L1 tracks too few outstanding loads to saturate memory bandwidth.
inline void prefetch(const void* from) { __builtin_prefetch(from, 0, 1); }

struct ByteRange {
  const void* first;
  long size;
};

// Spreads the prefetches of a range over a loop of `steps`, since the processor drops most of a burst of them.
class Prefetcher {
 public:
  Prefetcher(ByteRange range, long steps)
      : next_((const char*)range.first),
        step_bytes_(std::min(64 * kLines, ceil_div(range.size, std::max(1L, steps)))) {}

  void operator()() {
    for (long line = 0; line < kLines; ++line) prefetch(next_ + 64 * line);
    next_ += step_bytes_;
  }

 private:
  // A step prefetches this many cache lines. A bf16 dot product goes through the same weights in half the steps.
  static constexpr long kLines = kHasBf16Dot ? 2 : 1;

  const char* next_;
  long step_bytes_;
};

// These two convert the first and the second bf16 of each word to float.
inline Vec widen_even(Vec pairs) { return (Vec)((Bits)pairs << 16); }
inline Vec widen_odd(Vec pairs) { return (Vec)((Bits)pairs & 0xffff0000); }

// Adds one word of the rows of `x`, which lie `Stride` words apart, times that word of a panel to `sums`. With a stride
// that is not a constant, the compiler runs out of registers for the addresses.
template <long Stride, class X, int Rows>
ALWAYS_INLINE inline void add_word(const X* x, Vec first, Vec last, Vec (&sums)[Rows][2]) {
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    const Vec factor = splat_word(x + row * Stride * kPerWord<X>);
    sums[row][0] = multiply_add(X{}, factor, first, sums[row][0]);
    sums[row][1] = multiply_add(X{}, factor, last, sums[row][1]);
  }
}

// A tile of results, [rows, kPanel] with rows `stride` apart. A product overwrites it, unless it `accumulates`.
struct Sums {
  float* at;
  long stride;
  bool accumulates;

  template <int Rows>
  ALWAYS_INLINE void read(Vec (&sums)[Rows][2]) const {
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = Vec{};
    if (!accumulates) return;
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = load(at + i / 2 * stride + i % 2 * kLanes);
  }

  template <int Rows>
  ALWAYS_INLINE void write(const Vec (&sums)[Rows][2]) const {
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) store(at + i / 2 * stride + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
};

// Calls `use` with `count`, which is 1 to Most, as a compile-time constant.
template <int Most, class Use>
ALWAYS_INLINE inline void with_constant(long count, Use use) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, use);
  use(std::integral_constant<int, Most>{});
}

constexpr long kWordsPerPrefetch = 4;

template <long Stride, int Rows, class X>
NO_INLINE void multiply_rows(const X* x, const float* panel, long words, Sums y, Prefetcher& prefetcher) {
  Vec sums[Rows][2];
  y.read(sums);
  Prefetcher ahead = prefetcher;
  auto add_next_word = [&]() ALWAYS_INLINE {
    add_word<Stride>(x, load(panel), load(panel + kLanes), sums);
    panel += kPanel, x += kPerWord<X>;
  };
  for (long left = words / kWordsPerPrefetch; left; --left) {
    ahead();
#pragma GCC unroll 4
    for (long i = 0; i < kWordsPerPrefetch; ++i) add_next_word();
  }
#pragma GCC unroll 1
  for (long left = words % kWordsPerPrefetch; left > 0; --left) add_next_word();
  prefetcher = ahead;
  y.write(sums);
}

// Multiplies at most kTileRows rows of `x` by a panel.
template <long Stride, class X>
ALWAYS_INLINE inline void multiply_tile(long rows, const X* x, const float* panel, long words, Sums y,
                                        Prefetcher& prefetcher) {
  with_constant<kTileRows>(
      rows, [&](auto count) ALWAYS_INLINE { multiply_rows<Stride, count>(x, panel, words, y, prefetcher); });
}

// Returns the rows for the next tile. The last two tiles share theirs evenly, because a short tile stalls on its sums.
inline long next_tile_rows(long left) {
  return left <= kTileRows ? left : std::min<long>(kTileRows, ceil_div(left, 2));
}
