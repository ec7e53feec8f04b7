// The product of int8 or int4 panels with inputs that are rounded to integers.
//
// The reduction axis is cut into blocks, none of which crosses a group. Each row's inputs in a block share a scale.
// A block's integer sum is exact, and the blocks are added in order, so a row's result does not depend on its batch.
//
// A tile of rounded inputs is stored block by block: a BlockHeader for each row, then [step, row, kStepColumns].
#pragma once
#include "quantized_panel.h"

constexpr long kStepColumns = 16;

struct alignas(16) BlockHeader {
  float scale;
  int32_t sum;    // The sum of the rounded inputs, which the weights' zeros multiply.
  int32_t start;  // The word that each accumulator starts from.
};

// int8 weights multiply int16 inputs, since without VNNI a product of two whole bytes saturates.
template <bool Vnni>
struct Int8Format {
  using Input = int16_t;
  static constexpr long kStepBytes = kStepColumns * kPanel, kDefaultZero = 0;
  static constexpr long kMaxBlock = 256;  // 256 * 255 * 32767 fits in int32.

  static Vec in_word_order(Vec x) { return x; }
  static int32_t start(int32_t, int32_t) { return 0; }
  static Ints block_sum(Ints sum) { return sum; }

  template <int Rows>
  ALWAYS_INLINE static void add_step(const uint8_t* weights, const Input* x, Ints (&sums)[Rows][2]) {
#pragma GCC unroll 8
    for (long word = 0; word < kStepColumns / 2; ++word, weights += 2 * kPanel) {
      const Ints first = (Ints)load_signed_bytes(weights), last = (Ints)load_signed_bytes(weights + kPanel);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Ints factor = (Ints)splat_word(x + row * kStepColumns + 2 * word);
        sums[row][0] = add_short_products<Vnni>(first, factor, sums[row][0]);
        sums[row][1] = add_short_products<Vnni>(last, factor, sums[row][1]);
      }
    }
  }
};

// int4 weights multiply int8 inputs. Without VNNI an accumulator's word is two int16 sums, which may wrap on the way.
// They start from -8 times their inputs, so they end within 32 * 8 * 127 in a block of 64.
template <bool Vnni>
struct Int4Format {
  using Input = int8_t;
  static constexpr long kStepBytes = kStepColumns * kPanel / 2, kDefaultZero = 8;
  static constexpr long kMaxBlock = Vnni ? 128 : 64;

  // A word's low nibbles are its even columns, and its high nibbles its odd ones.
  static Vec in_word_order(Vec x) {
    return __builtin_shuffle(x, kLaneIndex / 8 * 8 + kLaneIndex % 4 * 2 + kLaneIndex / 4 % 2);
  }

  // `low` and `high` are the sums of the inputs in the low and the high halves of the words.
  static int32_t start(int32_t low, int32_t high) {
    return Vnni ? -8 * (low + high) : (uint16_t)(-8 * low) | (uint32_t)(-8 * high) << 16;
  }
  static Ints block_sum(Ints sum) { return Vnni ? sum : add_halves(sum); }

  template <int Rows>
  ALWAYS_INLINE static void add_step(const uint8_t* weights, const Input* x, Ints (&sums)[Rows][2]) {
#pragma GCC unroll 4
    for (long part = 0; part < kStepColumns / 4; ++part) {
      const float* const word = (const float*)weights + part / 2 * kPanel;
      const Ints first = (Ints)load(word) >> part % 2 * 4 & 0x0f0f0f0f;
      const Ints last = (Ints)load(word + kLanes) >> part % 2 * 4 & 0x0f0f0f0f;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Ints factor = (Ints)splat_word(x + row * kStepColumns + 4 * part);
        sums[row][0] = add_byte_products<Vnni>(first, factor, sums[row][0]);
        sums[row][1] = add_byte_products<Vnni>(last, factor, sums[row][1]);
      }
    }
  }
};

// Rounds a block of one row, whose steps lie `stride` apart in `to`. It leaves the rounding errors in `x`.
template <class Format>
inline BlockHeader round_block(float* x, long count, typename Format::Input* to, long stride) {
  constexpr float kLargest = std::numeric_limits<typename Format::Input>::max(), kSmallestRange = 1e-30f;
  Vec range = splat(kSmallestRange), sums = {};
  for (long i = 0; i < count; i += kLanes) range = larger(range, (Vec)((Bits)load(x + i) & 0x7fffffff));
  range = max_of_lanes(range);
  const Vec scale = range * (1 / kLargest), inverse = kLargest / range;
  for (long i = 0; i < count; i += kLanes) {
    const Vec exact = load(x + i), rounded = nearest(exact * inverse), ordered = Format::in_word_order(rounded);
    store(to + i / kStepColumns * stride + i % kStepColumns, __builtin_convertvector(ordered, Ints));
    store(x + i, fma(rounded, -scale, exact));
    sums += ordered;
  }
#pragma GCC unroll 4
  for (uint32_t step = kLanes / 2; step; step /= 2)
    if (step != 2) sums += __builtin_shuffle(sums, kLaneIndex ^ step);
  if (std::isnan(sums[0] + sums[2])) return {NAN, 0, 0};  // An input that is not finite must reach the outputs.
  const int32_t low = sums[0], high = sums[2];
  return {scale[0], low + high, Format::start(low, high)};
}

// How a layer's reduction axis is cut. `columns` includes the padding, and the last group and block may be shorter.
struct Blocking {
  GroupHeader header;
  long columns, group, block;
};

// Says what to prefetch while a panel is read: `start` bytes past its beginning, at `rate` / 256 of the reading's pace.
struct Lookahead {
  long start, rate;
};

// Multiplies a tile of `Rows` by `count` panels, which take turns block by block. `y` is [panel, row, kPanel].
template <class Format, int Rows>
NO_INLINE void multiply_integers(const Blocking blocking, const uint8_t* const* panels, long count, const char* tile,
                                 float* y, Lookahead lookahead) {
  using Input = typename Format::Input;
  const GroupHeader& header = blocking.header;
  const long ahead_per_step = Format::kStepBytes * lookahead.rate >> 8;
  for (long i = 0; i < count * Rows * kPanel; i += kLanes) store(y + i, Vec{});
  for (long column = 0, group_end = 0, group_at = 0, at = 0; column < blocking.columns; column += blocking.block) {
    const long ahead_at = lookahead.start + (at * lookahead.rate >> 8);
    if (column == group_end) group_at = at, at += header.bytes(), group_end += blocking.group;
    const long steps = (unsigned long)std::min(blocking.block, blocking.columns - column) / kStepColumns;
    const BlockHeader* const rows = (const BlockHeader*)tile;
    const Input *const first_x = (const Input*)(rows + Rows), *const last_x = first_x + steps * Rows * kStepColumns;
    for (long panel = 0; panel < count; ++panel) {
      const uint8_t *weights = panels[panel] + at, *ahead = panels[panel] + ahead_at;
      Ints sums[Rows][2];
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) sums[row][0] = sums[row][1] = (Ints)splat_word(&rows[row].start);
#pragma GCC unroll 1
      for (const Input* x = first_x; x != last_x; x += Rows * kStepColumns) {
#pragma GCC unroll 8
        for (long line = 0; line < Format::kStepBytes; line += 64) prefetch(ahead + line);
        Format::add_step(weights, x, sums);
        weights += Format::kStepBytes, ahead += ahead_per_step;
      }
      prefetch(ahead);  // This makes up for the header's bytes.
      const uint8_t* const group = panels[panel] + group_at;
#pragma GCC unroll 16
      for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = Format::block_sum(sums[i / 2][i % 2]);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        if (!header.has_zeros()) break;
        const Ints zeros = header.zeros(group, half * kLanes) - (int)Format::kDefaultZero;
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) sums[row][half] -= zeros * (Ints)splat_word(&rows[row].sum);
      }
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Vec scales = header.scales(group, half * kLanes);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          float* const total = y + (panel * Rows + row) * kPanel + half * kLanes;
          store(total, fma(__builtin_convertvector(sums[row][half], Vec) * rows[row].scale, scales, load(total)));
        }
      }
    }
    tile = (const char*)last_x, at += steps * Format::kStepBytes;
  }
}
