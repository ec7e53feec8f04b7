// The product of a tile of rows with int8, int4 or MXFP4 panels, which it decodes in registers.
//
// The reduction axis is cut into blocks, none of which crosses a group. A row's inputs in a block share a scale.
// A block's integer sum is exact, and the blocks are added in order, so a row's result does not depend on its batch.
//
// A tile of rounded inputs is stored block by block: a BlockHeader for each row, then [step, row, kStepColumns].
#pragma once
#include "integer_formats.h"

// How a layer's reduction axis is cut. `columns` includes the padding, and the last group and block may be shorter.
struct Blocking {
  GroupHeader header;
  long columns, group, block;
};

constexpr long kMaxStreams = 4, kFullRate = 256;

// The panels that are read together, each for `turn_steps` at a time. While a panel is read, the bytes from
// `ahead_bytes` past its beginning are prefetched, at `ahead_rate` / kFullRate of the pace of the reading.
struct Streams {
  const uint8_t* panels[kMaxStreams];
  long count, turn_steps, ahead_bytes, ahead_rate;
};

// Scales a block's sums, and adds them to `y`, which is [row, kPanel].
template <class Format, int Rows>
ALWAYS_INLINE inline void add_block(Ints (&sums)[Rows][2], const BlockHeader* rows,
                                    const GroupHeader& header, const uint8_t* group, float* y) {
#pragma GCC unroll 2
  for (long half = 0; half < 2; ++half) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) sums[row][half] = Format::block_sum(sums[row][half]);
    if (header.has_zeros()) {
      const Ints zeros = header.zeros(group, half * kLanes) - Format::kDefaultZero;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) sums[row][half] -= zeros * (Ints)splat_word(&rows[row].sum);
    }
    const Vec scales = header.scales(group, half * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      float* const total = y + row * kPanel + half * kLanes;
      store(total, fma(__builtin_convertvector(sums[row][half], Vec) * rows[row].scale, scales, load(total)));
    }
  }
}

// Multiplies a tile of `Rows` by the streams' panels, and adds the results to `y`, which is [stream, row, kPanel].
template <class Format, int Rows>
NO_INLINE void multiply_integers(const Blocking blocking, const Streams& streams, const char* tile, float* y) {
  using Input = typename Format::Input;
  const long ahead_per_step = Format::kStepBytes * streams.ahead_rate / kFullRate;
  Ints unfinished[kMaxStreams][Rows][2];
  for (long column = 0, group_end = 0, group_at = 0, at = 0; column < blocking.columns; column += blocking.block) {
    if (column == group_end) group_at = at, at += blocking.header.bytes(), group_end += blocking.group;
    const long steps = (unsigned long)std::min(blocking.block, blocking.columns - column) / kStepColumns;
    const BlockHeader* const rows = (const BlockHeader*)tile;
    tile += Rows * sizeof(BlockHeader);
    for (long step = 0; step < steps; step += streams.turn_steps) {
      const long turn = std::min(streams.turn_steps, steps - step);
      const long ahead_at = streams.ahead_bytes + (unsigned long)at * streams.ahead_rate / kFullRate;
      const Input *const first_x = (const Input*)tile, *const last_x = first_x + turn * Rows * kStepColumns;
      for (long stream = 0; stream < streams.count; ++stream) {
        const uint8_t *const panel = streams.panels[stream], *weights = panel + at, *ahead = panel + ahead_at;
        Ints sums[Rows][2];
        if (step == 0) {
#pragma GCC unroll 8
          for (int row = 0; row < Rows; ++row) sums[row][0] = sums[row][1] = (Ints)splat_word(&rows[row].start);
        } else {
#pragma GCC unroll 16
          for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = unfinished[stream][i / 2][i % 2];
        }
        const Input* x = first_x;
        do {
#pragma GCC unroll 8
          for (long line = 0; line < Format::kStepBytes; line += 64) prefetch(ahead + line);
          Format::add_step(weights, x, sums);
          weights += Format::kStepBytes, ahead += ahead_per_step, x += Rows * kStepColumns;
        } while (x != last_x);
        if (step + turn == steps) {
          prefetch(ahead);  // This covers the next group's header.
          add_block<Format>(sums, rows, blocking.header, panel + group_at, y + stream * Rows * kPanel);
        } else {
#pragma GCC unroll 16
          for (int i = 0; i < 2 * Rows; ++i) unfinished[stream][i / 2][i % 2] = sums[i / 2][i % 2];
        }
      }
      tile = (const char*)last_x, at += turn * Format::kStepBytes;
    }
  }
}
