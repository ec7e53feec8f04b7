// The one matrix product under both the linear layers and attention.
//
// A word is 32 bits of the summed axis: one float, or two bf16. A panel holds kPanel columns, word by word,
// so that the product reads it front to back. Every output is summed in word order however many rows there
// are, which is why a token's result does not depend on its batch.
#pragma once
#include "rows.h"

constexpr long kPanel = 2 * kLanes;
constexpr long kPrefetchWords = 512;  // how far ahead of the product a panel is fetched from memory

template <class T>
constexpr long kPerWord = 4 / sizeof(T);

// Adds rows of `x`, which lie `stride` elements apart, times one panel to `sums`.
template <class T, int Rows>
__attribute__((always_inline)) inline void multiply(const T* x, long stride, const float* panel, long words,
                                                    Vec (&sums)[Rows][2]) {
  for (long word = 0; word < words; ++word, panel += kPanel, x += kPerWord<T>) {
    for (long line = 0; line < kPanel; line += 16) __builtin_prefetch(panel + kPrefetchWords + line);
    Vec columns[2] = {load(panel), load(panel + kLanes)};
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      Vec factor = splat_word(x + row * stride);
      for (int half = 0; half < 2; ++half) {
        if constexpr (kPerWord<T> == 2)
          sums[row][half] = dot_pairs(factor, columns[half], sums[row][half]);
        else
          sums[row][half] = fma(factor, columns[half], sums[row][half]);
      }
    }
  }
}

// Writes the product to `y`, [rows, kPanel] with rows `y_stride` apart, or adds it to what is there.
template <class T, bool Add, int Rows = kTileRows<T>>
void multiply_tile(long rows, const T* x, long stride, const float* panel, long words, float* y, long y_stride) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<T, Add, Rows - 1>(rows, x, stride, panel, words, y, y_stride);
  Vec sums[Rows][2];
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = Add ? load(y + i / 2 * y_stride + i % 2 * kLanes) : Vec{};
  multiply<T, Rows>(x, stride, panel, words, sums);
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) store(y + i / 2 * y_stride + i % 2 * kLanes, sums[i / 2][i % 2]);
}
