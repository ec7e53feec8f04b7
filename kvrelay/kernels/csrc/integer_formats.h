// The arithmetic for int8, int4 and MXFP4 weights, and the rounding of their inputs. A format has these functions:
//
// - `in_word_order` puts a vector of inputs in the order in which `add_step` decodes the weights.
// - `start` returns the word that each accumulator of a block starts from.
// - `add_step` multiplies kStepColumns columns of a panel, which take kStepBytes, and adds to the accumulators.
// - `block_sum` turns an accumulator into int32 sums of (value - kDefaultZero) * input, in units of kUnit.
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
  // Lanes whose indices differ in bit 1 stay apart, since 4-bit weights sum them in different halves of a word.
#pragma GCC unroll 4
  for (uint32_t step = kLanes / 2; step; step /= 2)
    if (step != 2) sums += __builtin_shuffle(sums, kLaneIndex ^ step);
  if (std::isnan(sums[0] + sums[2])) return {NAN, 0, 0};  // An input that is not finite must reach the outputs.
  const int32_t low = sums[0], high = sums[2];
  return {scale[0] * Format::kUnit, low + high, Format::start(low, high)};
}

// int8 weights multiply int16 inputs, since without VNNI a product of two whole bytes saturates.
template <bool Vnni>
struct Int8Format {
  using Input = int16_t;
  static constexpr long kStepBytes = kStepColumns * kPanel;
  static constexpr int kDefaultZero = 0;
  static constexpr float kUnit = 1;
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

struct Int4Codes {
  static constexpr int kDefaultZero = 8;
  static constexpr float kUnit = 1;
  static constexpr long max_block(bool vnni) { return vnni ? 128 : 64; }
  static Ints values_of(Ints codes) { return codes; }
};

// Twice an E2M1 number is an integer from -12 to 12, so MXFP4 is int4 with a table look-up.
struct Mxfp4Codes {
  static constexpr int kDefaultZero = 12;
  static constexpr float kUnit = 0.5f;
  static constexpr long max_block(bool) { return 32; }
  static Ints values_of(Ints codes) {
    // These words hold kDefaultZero + kDoubledE2M1[code] for each code. The table repeats every 16 bytes.
    constexpr Bits kWords = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
    return (Ints)look_up_bytes(__builtin_shuffle(kWords, kLaneIndex % 4), (Bits)codes);
  }
};

// 4-bit weights multiply int8 inputs. Without VNNI an accumulator's word is two int16 sums, which may wrap on the way.
// Each starts from -kDefaultZero times the sum of its half of a block's inputs. So it ends within 32 * 8 * 127 for
// int4, and within 16 * 12 * 127 for MXFP4, and both fit.
template <bool Vnni, class Codes>
struct NibbleFormat : Codes {
  using Input = int8_t;
  static constexpr long kStepBytes = kStepColumns * kPanel / 2;
  static constexpr long kMaxBlock = Codes::max_block(Vnni);

  // A word's low nibbles are its even columns, and its high nibbles its odd ones.
  static Vec in_word_order(Vec x) {
    return __builtin_shuffle(x, kLaneIndex / 8 * 8 + kLaneIndex % 4 * 2 + kLaneIndex / 4 % 2);
  }

  // `low` and `high` are the sums of the inputs in the low and the high halves of the words.
  static int32_t start(int32_t low, int32_t high) {
    constexpr int kZero = Codes::kDefaultZero;
    return Vnni ? -kZero * (low + high) : (uint16_t)(-kZero * low) | (uint32_t)(-kZero * high) << 16;
  }
  static Ints block_sum(Ints sum) { return Vnni ? sum : add_halves(sum); }

  template <int Rows>
  ALWAYS_INLINE static void add_step(const uint8_t* weights, const Input* x, Ints (&sums)[Rows][2]) {
#pragma GCC unroll 4
    for (long part = 0; part < kStepColumns / 4; ++part) {
      const float* const word = (const float*)weights + part / 2 * kPanel;
      const Ints first = Codes::values_of((Ints)load(word) >> part % 2 * 4 & 0x0f0f0f0f);
      const Ints last = Codes::values_of((Ints)load(word + kLanes) >> part % 2 * 4 & 0x0f0f0f0f);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Ints factor = (Ints)splat_word(x + row * kStepColumns + 4 * part);
        sums[row][0] = add_byte_products<Vnni>(first, factor, sums[row][0]);
        sums[row][1] = add_byte_products<Vnni>(last, factor, sums[row][1]);
      }
    }
  }
};

template <bool Vnni>
using Int4Format = NibbleFormat<Vnni, Int4Codes>;
template <bool Vnni>
using Mxfp4Format = NibbleFormat<Vnni, Mxfp4Codes>;
