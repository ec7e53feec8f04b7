// Paged causal attention, for both prefill and decode.
//
// Keys are processed in tiles at fixed positions with an online softmax. No full score matrix is materialized, and a
// token's result does not depend on how its prefill was chunked.
#pragma once
#include "groups.h"
#include "multiply.h"

constexpr long kMaxHeadDim = 512;

// Returns one head's key at `position`. Its value is block_tokens * head_dim elements further on.
template <class T>
inline T* key_at(const AttentionCall& call, const Span& span, long kv_head, long position) {
  long block = call.blocks[span.first_block + position / call.block_tokens];
  long slot = (block * call.kv_heads + kv_head) * 2 * call.block_tokens + position % call.block_tokens;
  return (T*)call.pages + slot * call.head_dim;
}

// Applies the norm to a query or key head, and then the RoPE of the batch's `row`.
template <class T>
inline void place_head(const AttentionCall& call, const Norm& norm, long row, const T* from, T* to) {
  alignas(64) float head[kMaxHeadDim];
  normalize(norm, from, head, call.head_dim);
  const long pairs = call.rotary_pairs;
  for (long i = 0; i < pairs; i += kLanes) {
    long count = pairs - i;
    Vec cos = load(call.cos + row * pairs + i, count), sin = load(call.sin + row * pairs + i, count);
    Vec first = load(head + i, count), second = load(head + pairs + i, count);
    store(head + i, first * cos - second * sin, count);
    store(head + pairs + i, second * cos + first * sin, count);
  }
  convert(head, to, call.head_dim);
}

template <class T>
void store_state(const AttentionCall& call, Team& team) {
  const long width = call.kv_heads * call.head_dim;
  const Span* const end = call.spans + call.span_count;
  const Part rows = team.part(end[-1].first_row + end[-1].end - end[-1].start);
  for (const Span* span = call.spans; span != end; ++span) {
    const long last_row = std::min<long>(rows.last, span->first_row + span->end - span->start);
    for (long row = std::max<long>(rows.first, span->first_row); row < last_row; ++row) {
      const long position = span->start + row - span->first_row;
      const T* from = (const T*)call.qkv + (row + 1) * call.qkv_width - 2 * width;
      for (long head = 0; head < call.kv_heads; ++head, from += call.head_dim) {
        T* key = key_at<T>(call, *span, head, position);
        place_head(call, call.key_norm, row, from, key);
        std::memcpy(key + call.block_tokens * call.head_dim, from + width, call.head_dim * sizeof(T));
      }
    }
  }
  team.wait();
}

inline void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (long round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (long i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(square[i], square[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (long i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// Computes one query group's attention to one KV head. A row is one query head of one token. `Dim` is the head size, or
// 0 to read it at run time. A constant size removes the bounds checks from the loops.
template <class T, long Dim>
class GroupAttention {
 public:
  GroupAttention(const AttentionCall& call, const QueryGroup& group, long kv_head)
      : call_(call), group_(group), kv_head_(kv_head), sharing_(call.heads / call.kv_heads) {
    for (const Queries& member : group.members) rows_ += rows_of(member);
    static thread_local Scratch row_scratch, scratch;
    row_table_ = row_scratch.take<Row>(rows_);
    keys_ = scratch.take<float>(2 * kKeyTile * width() + 2 * rows_ * (width() + kLanes));
    values_ = keys_ + kKeyTile * width();
    outputs_ = values_ + kKeyTile * width();
    totals_ = (Vec*)(outputs_ + rows_ * width());
    peaks_ = totals_ + rows_;
    queries_ = (T*)(peaks_ + rows_);
  }

  void run() {
    start_rows();
    attend_to_keys(*group_.members[0].span, 0, group_.shared, 0, rows_);
    long row = 0;
    for (const Queries& member : group_.members) {
      const long oldest = std::max(group_.shared, oldest_key(member.first) / kKeyTile * kKeyTile);
      attend_to_keys(*member.span, oldest, member.last, row, row + rows_of(member));
      row += rows_of(member);
    }
    finish_rows();
  }

 private:
  static constexpr long kRows = kTileRows<T>, kTileWords = kKeyTile / kPerWord<T>;

  struct Row {
    long position, batch_row, column;
  };

  long dim() const { return Dim ? Dim : call_.head_dim; }
  long width() const { return round_up(dim(), kPanel); }
  long words() const { return dim() / kPerWord<T>; }
  long rows_of(const Queries& member) const { return (member.last - member.first) * sharing_; }
  long position(long row) const { return row_table_[row].position; }
  long batch_row(long row) const { return row_table_[row].batch_row; }
  long column(long row) const { return row_table_[row].column; }
  long oldest_key(long position) const { return call_.window ? std::max(0L, position + 1 - call_.window) : 0; }

  void start_rows() {
    Row* next = row_table_;
    for (const Queries& member : group_.members)
      for (long at = member.first; at < member.last; ++at)
        for (long head = kv_head_ * sharing_; head < (kv_head_ + 1) * sharing_; ++head)
          *next++ = {at, member.span->first_row + at - member.span->start, head * dim()};
    std::memset(outputs_, 0, rows_ * width() * sizeof(float));
    for (long row = 0; row < rows_; ++row) {
      const T* query = (const T*)call_.qkv + batch_row(row) * call_.qkv_width + column(row);
      place_head(call_, call_.query_norm, batch_row(row), query, queries_ + row * width());
      totals_[row] = Vec{};
      peaks_[row] = splat(-1e30f);
    }
  }

  void finish_rows() {
    for (long row = 0; row < rows_; ++row) {
      T* y = (T*)call_.y + batch_row(row) * call_.heads * dim() + column(row);
      Vec scale = 1 / sum_of_lanes(totals_[row]);
      for (long i = 0; i < dim(); i += kLanes)
        store(y + i, load(outputs_ + row * width() + i) * scale, dim() - i);
    }
  }

  void attend_to_keys(const Span& span, long first, long last, long first_row, long last_row) {
    for (long tile = first; tile < last; tile += kKeyTile) {
      arrange_tile(span, tile, last);
      for (long row = first_row; row < last_row; row += kRows)
        attend_to_tile(tile, row, std::min(kRows, last_row - row));
    }
  }

  // Repacks a tile of keys and values as panels, in runs of kLanes tokens. A page holds a whole number of runs.
  void arrange_tile(const Span& span, long tile, long last) {
    const long count = std::min(kKeyTile, last - tile), values = call_.block_tokens * dim();
    for (long token = 0; token < count; token += kLanes) {
      const T *keys = key_at<T>(call_, span, kv_head_, tile + token), *next = next_run(span, tile + token, last);
      next_values_[token / kLanes] = (const float*)(next + values);
      arrange_keys((const float*)keys, (const float*)next, keys_ + token / kPanel * words() * kPanel + token % kPanel);
      arrange_values(keys + values, std::min(kLanes, count - token), values_ + token / kPerWord<T> * kPanel);
    }
  }

  // Returns the keys to prefetch: those one tile after `position`, or past the end, the next head's first keys.
  const T* next_run(const Span& span, long position, long last) const {
    const long next = position + kKeyTile, end = round_up(last, kLanes);
    if (next < end) return key_at<T>(call_, span, kv_head_, next);
    return key_at<T>(call_, span, std::min(kv_head_ + 1, call_.kv_heads - 1), next % end);
  }

  // Slots past the sequence's end may hold anything, but they affect only scores that the mask replaces.
  void arrange_keys(const float* keys, const float* next, float* panel) const {
    const long words = this->words();
    for (long word = 0; word < words; word += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (long i = 0; i < kLanes; ++i) {
        prefetch(next + (word + i) * kLanes);
        square[i] = load(keys + i * words + word, words - word);
      }
      transpose(square);
#pragma GCC unroll 16
      for (long i = 0; i < kLanes; ++i)
        if (word + i < words) store(panel + (word + i) * kPanel, square[i]);
    }
  }

  void arrange_values(const T* values, long count, float* panels) const {
    const long dim = this->dim(), width = this->width();
    for (long token = 0; token < count; token += kPerWord<T>, panels += kPanel, values += kPerWord<T> * dim) {
      for (long i = 0; i < width; i += kPanel) {
        float* const to = panels + i * kTileWords;
        if constexpr (kPerWord<T> == 2) {
          auto pairs = [&](const T* row) { return load((const float*)(row + i), (dim - i) / 2); };
          const Vec even = pairs(values), odd = token + 1 < count ? pairs(values + dim) : Vec{};
          store(to, zip_halves_low(even, odd)), store(to + kLanes, zip_halves_high(even, odd));
        } else {
          store(to, load(values + i, dim - i)), store(to + kLanes, load(values + i + kLanes, dim - i - kLanes));
        }
      }
    }
  }

  void attend_to_tile(long tile, long first_row, long rows) {
    const long count = std::min(kKeyTile, position(first_row + rows - 1) + 1 - tile);
    if (count <= 0) return;
    alignas(64) float scores[kRows * kKeyTile];
    alignas(64) T weights[kRows * kKeyTile];
    for (long key = 0; key < count; key += kPanel) {
      auto fetch_values = [first = next_values_[key / kLanes], second = next_values_[key / kLanes + 1]](long word) {
        prefetch(first + word * kLanes), prefetch(second + word * kLanes);
      };
      multiply_tile<T, false>(rows, queries_ + first_row * width(), width(), keys_ + key * words(), words(),
                              scores + key, kKeyTile, fetch_values);
    }
    for (long i = 0; i < rows; ++i) weigh(tile, count, first_row + i, scores + i * kKeyTile, weights + i * kKeyTile);
    for (long i = 0; i < width(); i += kPanel)
      multiply_tile<T, true>(rows, weights, kKeyTile, values_ + i * kTileWords, ceil_div(count, kPerWord<T>),
                             outputs_ + first_row * width() + i, width(), [](long) {});
  }

  // Does one step of the online softmax: computes these scores' weights, and rescales earlier sums to the new maximum.
  void weigh(long tile, long count, long row, float* scores, T* weights) {
    const long at = position(row), oldest = std::max(0L, oldest_key(at) - tile), end = std::max(0L, at + 1 - tile);
    const Vec scale = splat(call_.scale * kLog2E);
    Vec peak = peaks_[row];
    for (long key = 0; key < count; key += kLanes) {
      Vec score = load(scores + key) * scale;
      if (key < oldest || key + kLanes > end) {
        Bits index = kLaneIndex + (uint32_t)key;
        score = (index >= (uint32_t)oldest) & (index < (uint32_t)end) ? score : splat(-INFINITY);
      }
      store(scores + key, score);
      peak = larger(peak, score);
    }
    peak = max_of_lanes(peak);
    Vec shrink = exp2<T>(peaks_[row] - peak), total = totals_[row] * shrink;
    for (long key = 0; key < count; key += kLanes) {
      Vec weight = exp2<T>(load(scores + key) - peak);
      store(weights + key, weight);
      total += weight;
    }
    peaks_[row] = peak;
    totals_[row] = total;
    float* output = outputs_ + row * width();
    for (long i = 0; i < width(); i += kLanes) store(output + i, load(output + i) * shrink);
  }

  const AttentionCall& call_;
  const QueryGroup& group_;
  const long kv_head_, sharing_;
  long rows_ = 0;
  const float* next_values_[kKeyTile / kLanes] = {};  // The values to prefetch, for each run of the next tile.
  Row* row_table_;
  float *keys_, *values_, *outputs_;
  Vec *totals_, *peaks_;
  T* queries_;
};

template <class T>
void attend(const AttentionCall& call, Team& team) {
  const std::vector<QueryGroup> groups = group_queries(call, team.size());
  team.deal(groups.size() * call.kv_heads, [&](long task) {
    const QueryGroup& group = groups[task / call.kv_heads];
    const long head = task % call.kv_heads;
    switch (call.head_dim) {
      case 64: return GroupAttention<T, 64>(call, group, head).run();
      case 128: return GroupAttention<T, 128>(call, group, head).run();
      default: return GroupAttention<T, 0>(call, group, head).run();
    }
  });
}
