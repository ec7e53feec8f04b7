// The product of a linear layer on AMX tiles. A bf16 panel's words are already in the layout that the tiles take.
//
// Every number of rows uses the tiles, since they round differently from the vector dot product.
#pragma once
#include "stored_product.h"

// This has the interface of VectorProduct. Tiles 0 to 3 hold 32 rows of sums, 4 and 5 inputs, and 6 and 7 weights.
class AmxProduct {
 public:
  static constexpr int kStreamedRows = 0;
  static constexpr long kRowMultiple = 16;

  AmxProduct() { _tile_loadconfig(&kConfig); }
  ~AmxProduct() { _tile_release(); }

  template <class Stored>
  NO_INLINE void multiply_chunk(Stored& reader, long rows, const Bf16* x, long words, Sums y,
                                const void* next_weights, ByteRange next_x) const {
    alignas(64) float decoded[kChunkWords * kPanel];
    const long reads = words / Stored::kWords, steps = ceil_div(words, kSide);
    Prefetcher weights({next_weights, reads * Stored::kBytes}, 3 * reads);
    long ready = 0;
    // Decoding stays a step ahead of the first rows' product, because a tile load waits for earlier stores to finish.
    multiply_rows(rows, x, decoded, steps, y, [&](long step) {
      for (const long end = std::min(step + 2, steps) * kSide; ready < end; ready += Stored::kWords) {
        auto keep = [to = decoded + ready * kPanel](long word, Vec first, Vec last) {
          store(to + word * kPanel, first), store(to + word * kPanel + kLanes, last);
        };
        weights(), weights(), weights();
        ready < words ? reader.read(keep) : (keep(0, Vec{}, Vec{}), keep(1, Vec{}, Vec{}));
      }
    });
    constexpr long kLinesPerStep = 4;
    Prefetcher inputs(next_x, (rows - 1) / (2 * kSide) * steps * kLinesPerStep);
    for (long row = 2 * kSide; row < rows; row += 2 * kSide) {
      const Sums sums{y.at + row * y.stride, y.stride, y.accumulates};
      multiply_rows(rows - row, x + row * kRowWords * 2, decoded, steps, sums, [&](long) {
        for (long line = 0; line < kLinesPerStep; ++line) inputs();
      });
    }
  }

 private:
  static constexpr long kSide = 16;  // A tile is this many rows of this many words.

  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  // g++ does not know that a tile load reads memory.
  static void finish_stores() { asm volatile("" ::: "memory"); }

  // Multiplies the first 32 of `rows`, or the first 16 if there are no more. `before(step)` precedes each 16 words.
  template <class Before>
  ALWAYS_INLINE static void multiply_rows(long rows, const Bf16* x, const float* panel, long steps, Sums y,
                                          Before before) {
    constexpr long kInputBytes = kRowWords * 4, kWeightBytes = kPanel * 4;
    const bool has_lower = rows > kSide;
    const long y_bytes = y.stride * 4;
    float *const upper = y.at, *const lower = y.at + kSide * y.stride;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    finish_stores();
    if (y.accumulates) {
      _tile_loadd(0, upper, y_bytes);
      _tile_loadd(1, upper + kLanes, y_bytes);
    }
    if (y.accumulates && has_lower) {
      _tile_loadd(2, lower, y_bytes);
      _tile_loadd(3, lower + kLanes, y_bytes);
    }
    for (long step = 0; step < steps; ++step, x += 2 * kSide, panel += kSide * kPanel) {
      before(step);
      finish_stores();
      _tile_stream_loadd(4, x, kInputBytes);
      _tile_loadd(6, panel, kWeightBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, panel + kLanes, kWeightBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (!has_lower) continue;
      _tile_stream_loadd(5, x + kSide * kRowWords * 2, kInputBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, upper, y_bytes);
    _tile_stored(1, upper + kLanes, y_bytes);
    if (!has_lower) return;
    _tile_stored(2, lower, y_bytes);
    _tile_stored(3, lower + kLanes, y_bytes);
  }
};
