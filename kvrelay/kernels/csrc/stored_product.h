// The product with panels in their stored format, which it decodes in registers.
#pragma once
#include "narrow.h"
#include "squeeze.h"

// A reader decodes one stored panel from front to back. Each call of `read(take)` makes kWords calls of
// `take(word, first columns, last columns)`, and advances `position()` by about kBytes, or half of that in float16.
// It keeps as many vectors in registers as the sums of kHeldRows rows would. FP8 panels have Fp8Reader.
template <class T>
using Reader = std::conditional_t<kIsBf16<T>, SqueezedReader, NarrowReader>;

// The input is cut along the reduction axis into chunks of at most kChunkWords. A chunk's rows lie this far apart,
// which is an odd number of cache lines, so that a tile's rows fall in different cache sets.
constexpr long kRowWords = (kChunkWords / 16 | 1) * 16;

// A memory-bound product reads several panels at once. One sequential stream does not saturate a core's memory
// bandwidth, and one panel's two sums for each row are too few to hide the latency of the arithmetic.
template <class Stored>
constexpr int streams_for(int rows) {
  return std::clamp(kDecodingRows / (rows + Stored::kHeldRows), 1, 4);
}

// Multiplies `Rows` of `x` by the next `words` of each of `Panels` readers. Their tiles lie one after another in `y`.
// `meanwhile(reader)` is called before each read, and `keep(word, first columns, last columns)` sees each word.
template <int Panels, int Rows, class X, class Stored, class Meanwhile, class Keep>
ALWAYS_INLINE inline void multiply_stored(Stored* stored, const X* x, long words, Sums y,
                                          Meanwhile meanwhile, Keep keep) {
  auto tile = [&](int panel) { return Sums{y.at + panel * Rows * y.stride, y.stride, y.accumulates}; };
  Vec sums[Panels][Rows][2];
  Stored readers[Panels];
#pragma GCC unroll 4
  for (int panel = 0; panel < Panels; ++panel) tile(panel).read(sums[panel]), readers[panel] = stored[panel];
  for (long word = 0; word < words; word += Stored::kWords) {
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
      meanwhile(readers[panel]);
      readers[panel].read([&](long i, Vec first, Vec last) ALWAYS_INLINE {
        keep(word + i, first, last);
        add_word<kRowWords>(x + (word + i) * kPerWord<X>, first, last, sums[panel]);
      });
    }
  }
#pragma GCC unroll 4
  for (int panel = 0; panel < Panels; ++panel) tile(panel).write(sums[panel]), stored[panel] = readers[panel];
}

// Multiplies by streams_for(Rows) panels' next `words`.
template <int Rows, class X, class Stored>
NO_INLINE void multiply_streams(Stored* readers, const X* x, long words, Sums y) {
  constexpr int kStreams = streams_for<Stored>(Rows);
  constexpr long kAhead = 8192 / kStreams;
  auto fetch = [](const Stored& reader) {
    for (long line = 0; line < Stored::kBytes; line += 64) prefetch(reader.position() + kAhead + line);
  };
  multiply_stored<kStreams, Rows>(readers, x, words, y, fetch, [](long, Vec, Vec) {});
}

// The product of a linear layer on the vector units.
struct VectorProduct {
  static constexpr int kStreamedRows = kDecodingRows;  // Up to this many rows go to multiply_streams instead.
  static constexpr long kRowMultiple = 1;              // The product touches inputs and sums up to a multiple of rows.

  // Multiplies `rows` of `x`, at least kDecodingRows, by the reader's next `words`, at most kChunkWords. The first tile
  // leaves the decoded words in the cache for the others. The early tiles prefetch a chunk of weights at
  // `next_weights`, and any later ones prefetch `next_x`.
  template <class X, class Stored>
  NO_INLINE void multiply_chunk(Stored& reader, long rows, const X* x, long words, Sums y, const void* next_weights,
                                ByteRange next_x) const {
    alignas(64) float decoded[kChunkWords * kPanel];
    const long tiles = ceil_div(rows - kDecodingRows, kTileRows), early_tiles = std::min(tiles, 5L);
    const long reads = words / Stored::kWords, steps = words / kWordsPerPrefetch;
    Prefetcher weights({next_weights, (reads + 2) * Stored::kBytes}, reads + early_tiles * steps);
    Prefetcher inputs(next_x, (tiles - early_tiles) * steps), in_first_tile = weights;
    multiply_stored<1, kDecodingRows>(
        &reader, x, words, y, [&](const Stored&) { in_first_tile(); },
        [&](long word, Vec first, Vec last) {
          store(decoded + word * kPanel, first), store(decoded + word * kPanel + kLanes, last);
        });
    weights = in_first_tile;
    for (long tile = 0, row = kDecodingRows; tile < tiles; ++tile) {
      const long count = next_tile_rows(rows - row);
      const Sums sums{y.at + row * y.stride, y.stride, y.accumulates};
      multiply_tile<kRowWords>(count, x + row * kRowWords * kPerWord<X>, decoded, words, sums,
                               tile < early_tiles ? weights : inputs);
      row += count;
    }
  }
};
