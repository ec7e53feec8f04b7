// Paged causal attention, for both prefill and decode.
//
// Keys are processed in tiles at fixed positions with an online softmax. No full score matrix is materialized, and a
// token's result does not depend on how its prefill was chunked. That holds for finite values only: a masked value
// is multiplied by zero, so an infinite one makes NaN of the few tokens before it.
#pragma once
#include "prefix_attention.h"

// Writes one head's key and value to FP8 pages. They are rounded to the model's dtype first, as in the reference.
template <class T>
NO_INLINE void round_to_fp8(const AttentionCall& call, const T* key, const T* value, Fp8* to) {
  convert(key, to, call.head_dim);
  convert(value, to + call.block_tokens * call.head_dim, call.head_dim);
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
        alignas(64) T unrounded[kMaxHeadDim];
        T* key = call.fp8_cache ? unrounded : key_at<T>(call, *span, head, position);
        place_head(call, call.key_norm, row, from, key);
        if (call.fp8_cache)
          round_to_fp8(call, key, from + width, key_at<Fp8>(call, *span, head, position));
        else
          std::memcpy(key + call.block_tokens * call.head_dim, from + width, call.head_dim * sizeof(T));
      }
    }
  }
  team.wait();
}

// Computes one query group's attention to one KV head. A row is one query head of one token.
template <class T, long Dim>
class GroupAttention {
 public:
  // `prefixes` is null if no span of the batch has a compacted prefix.
  GroupAttention(const AttentionCall& call, const QueryGroup& group, long kv_head,
                 const PrefixAttention<T, Dim>* prefixes)
      : call_(call), group_(group), prefixes_(prefixes), kv_head_(kv_head), sharing_(call.heads / call.kv_heads) {
    for (const Queries& member : group.members) rows_ += rows_of(member);
    static thread_local Scratch row_scratch, scratch;
    row_table_ = row_scratch.take<Row>(rows_);
    const long row_floats = OnlineSoftmax<T, Dim>::floats_per_row(dim());
    float* const memory = scratch.take<float>(rows_ * (row_floats + kQueryStride));
    softmax_ = {memory, rows_, dim()};
    queries_ = (X*)(memory + rows_ * row_floats);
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
  using X = Operand<T>;
  static constexpr long kQueryStride = KvTile<T, X, Dim>::kQueryStride;

  struct Row {
    long position, batch_row, column;
  };

  long dim() const { return Dim ? Dim : call_.head_dim; }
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
    softmax_.clear();
    for (long row = 0; row < rows_; ++row) {
      const T* query = (const T*)call_.qkv + batch_row(row) * call_.qkv_width + column(row);
      place_head(call_, call_.query_norm, batch_row(row), query, queries_ + row * kQueryStride);
    }
    if (!prefixes_) return;
    for (long row = 0; row < rows_; row += sharing_) prefixes_->merge_into(softmax_, row, batch_row(row), kv_head_);
  }

  void finish_rows() {
    for (long row = 0; row < rows_; ++row) {
      T* y = (T*)call_.y + batch_row(row) * call_.heads * dim() + column(row);
      Vec scale = cache_scale(call_) / softmax_.total(row);
      for (long i = 0; i < dim(); i += kLanes) store(y + i, load(softmax_.output(row) + i) * scale, dim() - i);
    }
  }

  void attend_to_keys(const Span& span, long first, long last, long first_row, long last_row) {
    if (call_.fp8_cache) return attend_to_pages<Fp8>(span, first, last, first_row, last_row);
    attend_to_pages<T>(span, first, last, first_row, last_row);
  }

  template <class Cached>
  NO_INLINE void attend_to_pages(const Span& span, long first, long last, long first_row, long last_row) {
    KvTile<Cached, X, Dim> kv(call_);
    for (long tile = first; tile < last; tile += kKeyTile) {
      kv.seek(span, kv_head_, tile, last, last_row - first_row);
      for (long row = first_row, rows; row < last_row; row += rows) {
        rows = next_tile_rows(last_row - row);
        attend_to_tile(kv, tile, row, rows);
      }
    }
  }

  template <class Tile>
  void attend_to_tile(const Tile& kv, long tile, long first_row, long rows) {
    const long count = std::min(kKeyTile, position(first_row + rows - 1) + 1 - tile);
    if (count <= 0) return;
    alignas(64) float scores[kTileRows * kKeyTile];
    alignas(64) X weights[kTileRows * kKeyTile];
    kv.score(rows, queries_ + first_row * kQueryStride, count, scores);
    for (long i = 0; i < rows; ++i) weigh(tile, count, first_row + i, scores + i * kKeyTile, weights + i * kKeyTile);
    kv.add_values(rows, weights, count, softmax_.output(first_row));
  }

  // Scales and masks a row's scores, and does one step of the online softmax.
  NO_INLINE void weigh(long tile, long count, long row, float* scores, X* weights) {
    const long at = position(row), oldest = std::max(0L, oldest_key(at) - tile), end = std::max(0L, at + 1 - tile);
    const Vec scale = splat(call_.scale * kLog2E * cache_scale(call_));
    Vec peak = softmax_.peak(row);
    for (long key = 0; key < count; key += kLanes) {
      Vec score = load(scores + key) * scale;
      if (key < oldest || key + kLanes > end) {
        Bits index = kLaneIndex + (uint32_t)key;
        score = (index >= (uint32_t)oldest) & (index < (uint32_t)end) ? score : splat(-INFINITY);
      }
      store(scores + key, score);
      peak = larger(peak, score);
    }
    softmax_.weigh(row, peak, scores, count, weights);
  }

  const AttentionCall& call_;
  const QueryGroup& group_;
  const PrefixAttention<T, Dim>* const prefixes_;
  const long kv_head_, sharing_;
  long rows_ = 0;
  Row* row_table_;
  OnlineSoftmax<T, Dim> softmax_;
  X* queries_;
};

template <class T, long Dim>
void attend_to_spans(const AttentionCall& call, Team& team, const PrefixAttention<T, Dim>* prefixes) {
  const std::vector<QueryGroup> groups = group_queries(call, team.size());
  // In decode, a task is a run of heads, so that a thread reads what it prefetched. A prefill's tasks are long enough.
  const Span& last = call.spans[call.span_count - 1];
  const bool is_decode = last.first_row + last.end - last.start == call.span_count;
  const long count = groups.size(), tasks_wanted = kTasksPerThread * team.size();
  const long runs = is_decode ? std::min(call.kv_heads, ceil_div(tasks_wanted, count)) : call.kv_heads;
  team.deal(count * runs, [&](long task) {
    const QueryGroup& group = groups[task / runs];
    const long run = task % runs;
    for (long head = call.kv_heads * run / runs; head < call.kv_heads * (run + 1) / runs; ++head)
      GroupAttention<T, Dim>(call, group, head, prefixes).run();
  });
}

template <class T, long Dim>
void attend_with_head_dim(const AttentionCall& call, Team& team) {
  if (!call.prefix_count) return attend_to_spans<T, Dim>(call, team, nullptr);
  const PrefixAttention<T, Dim> prefixes(call, team);
  attend_to_spans(call, team, &prefixes);
}

template <class T>
void attend(const AttentionCall& call, Team& team) {
  if (call.head_dim == 64) return attend_with_head_dim<T, 64>(call, team);
  if (call.head_dim == 128) return attend_with_head_dim<T, 128>(call, team);
  attend_with_head_dim<T, 0>(call, team);
}
