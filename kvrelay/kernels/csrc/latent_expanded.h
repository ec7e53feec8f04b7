// MLA for long prefill chunks. Each tile of latents is expanded to one head's keys and values, and all of the chunk's
// queries attend to it. With DeepSeek's sizes, a query and a key then take under a third of absorption's arithmetic.
#pragma once
#include "latent_steps.h"

template <class T>
inline void read_cached(const T* from, long count, T* to) {
  std::copy_n(from, count, to);
}

// Every dtype holds every FP8 value exactly.
template <class T>
NO_INLINE void read_cached(const Fp8* from, long count, T* to) {
  for (long i = 0; i < count; i += kPanel) {
    Fp8 padded[kPanel] = {};
    const bool is_whole = i + kPanel <= count;
    if (!is_whole) std::copy(from + i, from + count, padded);
    Vec first, last;
    load_fp8(is_whole ? from + i : padded, first, last);
    store(to + i, first * kFp8Scale, count - i);
    store(to + i + kLanes, last * kFp8Scale, count - i - kLanes);
  }
}

// Computes one head's attention for all of a span's rows.
template <class T>
class ExpandedAttention {
 public:
  ExpandedAttention(const LatentCall& call, const Span& span, long head)
      : call_(call), span_(span), head_(head), stride_(std::max(call.attention.head_dim, call.value_dim)) {
    static thread_local Scratch scratch;
    latents_ = scratch.take<T>(kKeyTile * (call.latent_dim + 3 * stride_));
    products_ = latents_ + kKeyTile * call.latent_dim;
    keys_ = products_ + kKeyTile * stride_;
    values_ = keys_ + kKeyTile * stride_;
  }

  NO_INLINE void run() {
    const AttentionCall& attention = call_.attention;
    const long count = span_.end - span_.start, value_dim = call_.value_dim;
    CausalRows<T> rows(count, query_stride(0), value_dim, attention.scale * kLog2E, 0);
    for (long i = 0, batch_row = span_.first_row; i < count; ++i, ++batch_row) {
      rows.position(i) = span_.start + i;
      join_query(call_, latent_query<T>(call_, batch_row, head_), call_.nope_dim(), batch_row, head_, rows.query(i));
    }
    KvTile<T, Operand<T>, 0> kv({attention.head_dim, value_dim, stride_, values_ - keys_});
    for (long tile = 0; tile < span_.end; tile += kKeyTile) {
      const long keys = std::min(kKeyTile, span_.end - tile);
      expand(tile, keys);
      kv.seek({0, keys}, count, [&](long key) { return keys_ + key % kKeyTile * stride_; });
      rows.attend(kv, tile, {std::max(0L, tile - span_.start), count});
    }
    for (long i = 0; i < count; ++i) {
      T* const y = (T*)attention.y + ((span_.first_row + i) * attention.heads + head_) * value_dim;
      rows.softmax.write(i, 1, value_dim, y);
    }
  }

 private:
  // Fills `keys_` and `values_` for `count` positions from `first`.
  void expand(long first, long count) {
    call_.attention.fp8_cache ? gather<Fp8>(first, count) : gather<T>(first, count);
    multiply(call_.expand_key, call_.nope_dim(), count, keys_);
    multiply(call_.expand_value, call_.value_dim, count, values_);
  }

  void multiply(const LinearCall& layer, long outputs, long count, T* to) {
    multiply_head(call_, layer, head_, outputs, latents_, count, products_);
    for (long i = 0; i < count; ++i) std::copy_n(products_ + i * outputs, outputs, to + i * stride_);
  }

  template <class Cached>
  void gather(long first, long count) {
    for (long i = 0; i < count; ++i) {
      const Cached* const cached = latent_at<Cached>(call_, span_, first + i);
      read_cached(cached, call_.latent_dim, latents_ + i * call_.latent_dim);
      read_cached(cached + call_.latent_dim, call_.rope_dim, keys_ + i * stride_ + call_.nope_dim());
    }
  }

  const LatentCall& call_;
  const Span& span_;
  const long head_, stride_;
  T *latents_, *products_, *keys_, *values_;  // Each has a row for each position in a tile.
};
