// Paged causal attention, for both prefill and decode.
//
// Keys are processed in tiles at fixed positions with an online softmax. No full score matrix is materialized, and a
// token's result does not depend on how its prefill was chunked. That holds for finite values only: a masked value
// is multiplied by zero, so an infinite one makes NaN of the few tokens before it.
#pragma once
#include "attention_rows.h"
#include "fused_steps.h"
#include "prefix_attention.h"

// Returns one head's key at `position`. Its value is block_tokens * head_dim elements further on.
template <class T>
inline T* key_at(const AttentionCall& call, const Span& span, long kv_head, long position) {
  long block = call.blocks[span.first_block + position / call.block_tokens];
  long slot = (block * call.kv_heads + kv_head) * 2 * call.block_tokens + position % call.block_tokens;
  return (T*)call.pages + slot * call.head_dim;
}

// Writes one head's key and value to FP8 pages. They are rounded to the model's dtype first, as in the reference.
template <class T>
NO_INLINE void round_to_fp8(const AttentionCall& call, const T* key, const T* value, Fp8* to) {
  convert(key, to, call.head_dim);
  convert(value, to + call.block_tokens * call.head_dim, call.head_dim);
}

template <class T>
void store_state(const AttentionCall& call, Team& team) {
  const long width = call.kv_heads * call.head_dim;
  share_tokens(call, team, [&](const Span& span, long position) {
    const long row = span.first_row + position - span.start;
    const T* from = (const T*)call.qkv + (row + 1) * call.qkv_width - 2 * width;
    for (long head = 0; head < call.kv_heads; ++head, from += call.head_dim) {
      alignas(64) T unrounded[kMaxHeadDim];
      T* key = call.fp8_cache ? unrounded : key_at<T>(call, span, head, position);
      place_head(call, call.key_norm, row, from, key);
      if (call.fp8_cache)
        round_to_fp8(call, key, from + width, key_at<Fp8>(call, span, head, position));
      else
        std::memcpy(key + call.block_tokens * call.head_dim, from + width, call.head_dim * sizeof(T));
    }
  });
}

// Computes one query group's attention to one KV head. A row is one query head of one token.
template <class T>
class GroupAttention {
 public:
  // `prefixes` is null if no span of the batch has a compacted prefix.
  GroupAttention(const AttentionCall& call, const QueryGroup& group, long kv_head, const PrefixAttention<T>* prefixes)
      : call_(call), group_(group), prefixes_(prefixes), kv_head_(kv_head), sharing_(call.heads / call.kv_heads),
        row_count_(count_rows()),
        rows_(row_count_, query_stride(dim()), dim(), call.scale * kLog2E * cache_scale(call), call.window) {}

  void run() {
    for_rows([&](const Row& row) { start_row(row); });
    if (prefixes_) for_rows([&](const Row& row) { add_prefix(row); });
    attend_to_keys(*group_.members[0].span, {0, group_.shared}, {0, row_count_});
    long row = 0;
    for (const Queries& member : group_.members) {
      const long oldest = std::max(group_.shared, rows_.oldest_run(member.first));
      attend_to_keys(*member.span, {oldest, member.last}, {row, row + rows_of(member)});
      row += rows_of(member);
    }
    for_rows([&](const Row& row) { finish_row(row); });
  }

 private:
  struct Row {
    long index, position, batch_row, head;
  };

  long dim() const { return call_.head_dim; }
  long rows_of(const Queries& member) const { return (member.last - member.first) * sharing_; }
  const T* query_of(const Row& row) const {
    return (const T*)call_.qkv + row.batch_row * call_.qkv_width + row.head * dim();
  }

  long count_rows() const {
    long count = 0;
    for (const Queries& member : group_.members) count += rows_of(member);
    return count;
  }

  template <class Use>
  void for_rows(Use use) const {
    long index = 0;
    for (const Queries& member : group_.members)
      for (long at = member.first; at < member.last; ++at)
        for (long head = kv_head_ * sharing_; head < (kv_head_ + 1) * sharing_; ++head)
          use({index++, at, member.span->first_row + at - member.span->start, head});
  }

  void start_row(const Row& row) {
    rows_.position(row.index) = row.position;
    place_head(call_, call_.query_norm, row.batch_row, query_of(row), rows_.query(row.index));
    if (call_.sinks) rows_.softmax.add_sink(row.index, call_.sinks[row.head] * kLog2E);
  }

  void add_prefix(const Row& row) {
    if (row.head % sharing_ == 0) prefixes_->merge_into(rows_.softmax, row.index, row.batch_row, kv_head_);
  }

  void finish_row(const Row& row) {
    if (call_.gated) {
      const T* const gates = query_of(row) + call_.heads * dim();
      float* const sums = rows_.softmax.output(row.index);
      for (long i = 0; i < dim(); i += kLanes)
        store(sums + i, times_sigmoid<T>(load(sums + i), load(gates + i, dim() - i)));
    }
    T* const y = (T*)call_.y + (row.batch_row * call_.heads + row.head) * dim();
    rows_.softmax.write(row.index, cache_scale(call_), dim(), y);
  }

  NO_INLINE void attend_to_keys(const Span& span, Part keys, Part rows) {
    if (keys.first < keys.last) with_paged_tile<T>(call_, [&](auto&& kv) { attend_to_pages(kv, span, keys, rows); });
  }

  template <class Tile>
  void attend_to_pages(Tile& kv, const Span& span, Part keys, Part rows) {
    using Cached = typename Tile::Cached;
    // Past the end of this head's keys, the next head's first ones are prefetched.
    const long end = round_up(keys.last, kLanes), next_head = std::min(kv_head_ + 1, call_.kv_heads - 1);
    const long oldest = rows_.oldest_run(rows_.position(rows.first));
    for (long tile = keys.first / kKeyTile * kKeyTile; tile < keys.last; tile += kKeyTile) {
      const Part in_tile{std::max(0L, keys.first - tile), std::min(kKeyTile, keys.last - tile)};
      kv.seek(in_tile, rows.last - rows.first, [&](long key) {
        if (tile + key < end) return key_at<Cached>(call_, span, kv_head_, tile + key);
        return key_at<Cached>(call_, span, next_head, std::min(oldest + tile + key - end, end - kLanes));
      });
      rows_.attend(kv, tile, rows);
    }
  }

  const AttentionCall& call_;
  const QueryGroup& group_;
  const PrefixAttention<T>* const prefixes_;
  const long kv_head_, sharing_, row_count_;
  CausalRows<T> rows_;
};

template <class T>
void attend_to_spans(const AttentionCall& call, Team& team, const PrefixAttention<T>* prefixes) {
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
      GroupAttention<T>(call, group, head, prefixes).run();
  });
}

template <class T>
void attend(const AttentionCall& call, Team& team) {
  if (!call.prefix_count) return attend_to_spans<T>(call, team, nullptr);
  const PrefixAttention<T> prefixes(call, team);
  attend_to_spans(call, team, &prefixes);
}
