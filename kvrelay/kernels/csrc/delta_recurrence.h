// The gated delta rule's recurrence on one value head's state, a float matrix S of [key_dim, value_dim]:
//
//   S *= decay;  S += key * (beta * (value - key @ S));  output = query @ S
//
// Its columns are independent, so a strip of them stays in the L1 cache for many tokens. Prefill does the same
// arithmetic as decode, a token at a time, so the bits do not depend on how a prompt was chunked.
#pragma once
#include "multiply.h"

// A prefill copies a strip of this many columns out of its matrix, so that its rows do not conflict in the cache.
constexpr long kStrip = 4 * kLanes;

// Up to this many tokens are memory-bound. They work in place, on wider strips, which read memory more nearly in order.
constexpr long kInPlaceTokens = 4, kInPlaceStrip = 8 * kLanes;

// Consecutive tokens of one value head. The values and the outputs are followed by room for a whole last strip.
struct DeltaTokens {
  long count;
  const float *queries, *keys, *values;  // A token's are `stride` after those of the token before it.
  long stride;
  const float *decays, *betas;  // [count]
  float* outputs;
  long output_stride;
};

// Prefetches the state that the thread will advance next, a little for each row of a strip that it reads.
class StatePrefetcher {
 public:
  StatePrefetcher(ByteRange state, long rows_read)
      : next_((const char*)state.first), step_bytes_(std::min(64 * kLines, ceil_div(state.size, rows_read))) {}

  void operator()() {
    for (long line = 0; line < kLines; ++line) prefetch(next_ + 64 * line);
    next_ += step_bytes_;
  }

 private:
  // A decode step reads each row twice. The last line makes up for the convolution's part of the state.
  static constexpr long kLines = kInPlaceStrip * sizeof(float) / 2 / 64 + 1;

  const char* next_;
  long step_bytes_;
};

// Advances the strip of columns that starts at `column`. Its `key_dim` rows lie `stride` apart.
template <long Vectors>
NO_INLINE void advance_strip(float* strip, long stride, long key_dim, const DeltaTokens tokens, long column,
                             StatePrefetcher& prefetcher) {
  StatePrefetcher ahead = prefetcher;
  Vec recalled[Vectors] = {};  // This is key @ S for the next token, before its decay.
  for (long row = 0; row < key_dim; ++row) {
    ahead();
    const Vec key = splat(tokens.keys[row]);
#pragma GCC unroll 8
    for (long i = 0; i < Vectors; ++i)
      recalled[i] = multiply_add(float{}, key, load(strip + row * stride + i * kLanes), recalled[i]);
  }
  for (long token = 0; token < tokens.count; ++token) {
    const long at = token * tokens.stride;
    const float *const query = tokens.queries + at, *const key = tokens.keys + at;
    const float* const next_key = token + 1 < tokens.count ? key + tokens.stride : key;
    const Vec decay = splat(tokens.decays[token]);
    Vec written[Vectors], output[Vectors] = {};
#pragma GCC unroll 8
    for (long i = 0; i < Vectors; ++i) {
      written[i] = (load(tokens.values + at + column + i * kLanes) - recalled[i] * decay) * tokens.betas[token];
      recalled[i] = Vec{};
    }
    float* state = strip;
    for (long row = 0; row < key_dim; ++row, state += stride) {
      if (token == 0) ahead();
      const Vec key_factor = splat(key[row]), query_factor = splat(query[row]), next_factor = splat(next_key[row]);
#pragma GCC unroll 8
      for (long i = 0; i < Vectors; ++i) {
        const Vec updated = fma(key_factor, written[i], load(state + i * kLanes) * decay);
        store(state + i * kLanes, updated);
        output[i] = multiply_add(float{}, query_factor, updated, output[i]);
        recalled[i] = multiply_add(float{}, next_factor, updated, recalled[i]);
      }
    }
#pragma GCC unroll 8
    for (long i = 0; i < Vectors; ++i)
      store(tokens.outputs + token * tokens.output_stride + column + i * kLanes, output[i]);
  }
  prefetcher = ahead;
}

NO_INLINE inline void advance_matrix(float* matrix, long key_dim, long value_dim, const DeltaTokens& tokens,
                                     StatePrefetcher& prefetcher) {
  static thread_local Scratch scratch;
  long column = 0;
  if (tokens.count <= kInPlaceTokens)
    for (; column + kInPlaceStrip <= value_dim; column += kInPlaceStrip)
      advance_strip<kInPlaceStrip / kLanes>(matrix + column, value_dim, key_dim, tokens, column, prefetcher);
  for (; column < value_dim; column += kStrip) {
    const long width = std::min(kStrip, value_dim - column);
    float* const strip = scratch.take<float>(key_dim * kStrip);
    for (long row = 0; row < key_dim; ++row)
      for (long i = 0; i < kStrip; i += kLanes)
        store(strip + row * kStrip + i, load(matrix + row * value_dim + column + i, width - i));
    advance_strip<kStrip / kLanes>(strip, kStrip, key_dim, tokens, column, prefetcher);
    for (long row = 0; row < key_dim; ++row) convert(strip + row * kStrip, matrix + row * value_dim + column, width);
  }
}
