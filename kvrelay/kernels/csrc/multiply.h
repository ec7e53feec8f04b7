// The matrix product that both the linear layers and attention use.
//
// A word is 32 bits of the reduction axis: one float, or two bf16. A panel holds kPanel columns, word by word, so that
// the product reads it sequentially. Every output is summed in word order however many rows there are, so a token's
// result does not depend on its batch.
#pragma once
#include "rows.h"

constexpr long kPanel = 2 * kLanes;
constexpr long kPrefetchWords = 2048;  // Weights are prefetched this far ahead of the product.

template <class T>
constexpr long kPerWord = 4 / sizeof(T);

// Prefetches into the outer caches only. L1 tracks too few outstanding loads to saturate memory bandwidth.
inline void prefetch(const float* from) { __builtin_prefetch(from, 0, 1); }

// Adds one word of the rows of `x`, which lie `stride` elements apart, times that word of a panel to `sums`.
template <class T, int Rows>
__attribute__((always_inline)) inline void add_word(const T* x, long stride, Vec first, Vec last,
                                                    Vec (&sums)[Rows][2]) {
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    const Vec factor = splat_word(x + row * stride);
    if constexpr (kPerWord<T> == 2)
      sums[row][0] = dot_pairs(factor, first, sums[row][0]), sums[row][1] = dot_pairs(factor, last, sums[row][1]);
    else
      sums[row][0] = fma(factor, first, sums[row][0]), sums[row][1] = fma(factor, last, sums[row][1]);
  }
}

// Writes the product to `y`, [rows, kPanel] with rows `y_stride` apart, or with `Add` adds it to `y`. `meanwhile(word)`
// lets the caller spread out prefetches, since the processor drops most of a burst of them.
template <class T, bool Add, int Rows = kTileRows<T>, class Word, class Meanwhile>
void multiply_tile(long rows, const T* x, long stride, const Word* panel, long words, float* y, long y_stride,
                   Meanwhile meanwhile) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<T, Add, Rows - 1>(rows, x, stride, panel, words, y, y_stride, meanwhile);
  Vec sums[Rows][2];
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = Add ? load(y + i / 2 * y_stride + i % 2 * kLanes) : Vec{};
  for (long word = 0; word < words; ++word, panel += kPanel, x += kPerWord<T>) {
    meanwhile(word);
    add_word<T, Rows>(x, stride, load(panel), load(panel + kLanes), sums);
  }
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) store(y + i / 2 * y_stride + i % 2 * kLanes, sums[i / 2][i % 2]);
}
