// The arithmetic for int8 and int4 weights, and the rounding of their inputs. A format has these functions:
//
// - `in_word_order` puts a vector of inputs in the order in which `add_step` decodes the weights.
// - `start` returns the word that each accumulator of a block starts from.
// - `add_step` multiplies kStepColumns columns of a panel, which take kStepBytes, and adds to the accumulators.
// - `block_sum` turns an accumulator into int32 sums of (value - kDefaultZero) * input.
#pragma once
#include "quantized_panel.h"

constexpr long kStepColumns = 16;

struct alignas(16) BlockHeader {
  float scale;
  int32_t sum;    // The sum of the rounded inputs, which the weights' zeros multiply.
  int32_t start;  // The word that each accumulator starts from.
};

// Rounds a block to integers that share a scale, and leaves the rounding errors in `x`.
// Each kStepColumns of them are written `stride` elements after the previous ones.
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
  // Lanes whose indices differ in bit 1 stay apart, since int4 sums them in different halves of a word.
#pragma GCC unroll 4
  for (uint32_t step = kLanes / 2; step; step /= 2)
    if (step != 2) sums += __builtin_shuffle(sums, kLaneIndex ^ step);
  if (std::isnan(sums[0] + sums[2])) return {NAN, 0, 0};  // An input that is not finite must reach the outputs.
  const int32_t low = sums[0], high = sums[2];
  return {scale[0], low + high, Format::start(low, high)};
}

// int8 weights multiply int16 inputs, since without VNNI a product of two whole bytes saturates.
template <bool Vnni>
struct Int8Format {
  using Input = int16_t;
  static constexpr long kStepBytes = kStepColumns * kPanel;
  static constexpr int kDefaultZero = 0;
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
// Each starts from -8 times the sum of its 32 inputs in a block of 64, so it ends within 32 * 8 * 127, which fits.
template <bool Vnni>
struct Int4Format {
  using Input = int8_t;
  static constexpr long kStepBytes = kStepColumns * kPanel / 2;
  static constexpr int kDefaultZero = 8;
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
