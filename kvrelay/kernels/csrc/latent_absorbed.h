// MLA with weight absorption, for decode and short chunks.
//
// The key weights turn each head's query into a latent. All heads then attend to the paged latents, as the query heads
// of one KV head would. The value weights are applied last, to each head's weighted sum of the latents.
#pragma once
#include "latent_plan.h"
#include "latent_steps.h"

template <class T>
class AbsorbedAttention {
 public:
  // All of the team's threads must construct and run this together.
  AbsorbedAttention(const LatentCall& call, const std::vector<const Span*>& spans, Team& team)
      : call_(call), team_(team), plan_(spans, call.attention.heads, team.size()), heads_(call.attention.heads),
        tokens_(plan_.batch_rows.size()), row_floats_(Softmax::floats_per_row(call.latent_dim)) {
    const long result_floats = plan_.results * row_floats_;
    results_ = team.allocate<float>(result_floats + ceil_div(heads_ * tokens_ * call.latent_dim, kPerWord<T>));
    latents_ = (T*)(results_ + result_floats);
  }

  NO_INLINE void run() {
    const Part own_heads = team_.part(heads_);
    for (long head = own_heads.first; head < own_heads.last; ++head) absorb_queries(head);
    team_.wait();
    team_.deal(plan_.tasks.size(), [&](long task) { attend(plan_.tasks[task]); });
    if (plan_.results) merge_split_groups();
    for (long head = own_heads.first; head < own_heads.last; ++head) expand_values(head);
    team_.wait();
  }

 private:
  using Softmax = OnlineSoftmax<T>;

  T* head_latents(long head) const { return latents_ + head * tokens_ * call_.latent_dim; }
  T* latent_of(const LatentGroup& group, long row) const {
    return head_latents(row % heads_) + (group.first_token + row / heads_) * call_.latent_dim;
  }
  Softmax result_of(const LatentGroup& group, long range) const {
    const long first = group.first_result + range * group.row_count();
    return {results_ + first * row_floats_, group.row_count(), call_.latent_dim};
  }

  // Returns a cleared softmax, which lasts until the thread's next call.
  Softmax new_softmax(long rows) const {
    static thread_local Scratch scratch;
    Softmax softmax(scratch.take<float>(rows * row_floats_), rows, call_.latent_dim);
    softmax.clear();
    return softmax;
  }

  void absorb_queries(long head) const {
    static thread_local Scratch scratch;
    const long dim = call_.nope_dim();
    T* const queries = scratch.take<T>(tokens_ * dim);
    for (long token = 0; token < tokens_; ++token)
      std::copy_n(latent_query<T>(call_, plan_.batch_rows[token], head), dim, queries + token * dim);
    multiply_head(call_, call_.absorb_query, head, call_.latent_dim, queries, tokens_, head_latents(head));
  }

  NO_INLINE void attend(const LatentTask& task) const {
    const LatentGroup& group = plan_.groups[task.group];
    const AttentionCall& attention = call_.attention;
    const long count = group.row_count();
    CausalRows<T> rows(count, query_stride(0), call_.latent_dim, attention.scale * kLog2E * cache_scale(attention), 0);
    for (long i = 0, row = group.rows.first; i < count; ++i, ++row) {
      const long token = row / heads_, batch_row = group.span->first_row + token;
      rows.position(i) = group.span->start + token;
      join_query(call_, latent_of(group, row), call_.latent_dim, batch_row, row % heads_, rows.query(i));
    }
    if (group.is_split) {
      rows.softmax = result_of(group, task.ranges.first);
      return attend_to_range(group, task.ranges.first, rows);
    }
    Softmax merged = new_softmax(count);
    for (long range = task.ranges.first; range < task.ranges.last; ++range) {
      attend_to_range(group, range, rows);
      for (long i = 0; i < count; ++i) merged.merge(i, rows.softmax, i);
    }
    for (long i = 0; i < count; ++i) finish_row(merged, i, group, group.rows.first + i);
  }

  NO_INLINE void attend_to_range(const LatentGroup& group, long range, CausalRows<T>& rows) const {
    const Part keys{range * kLatentRangeKeys, std::min((range + 1) * kLatentRangeKeys, group.keys)};
    rows.softmax.clear();
    call_.attention.fp8_cache ? attend_to_pages<Fp8>(group, keys, rows) : attend_to_pages<T>(group, keys, rows);
  }

  template <class Cached>
  void attend_to_pages(const LatentGroup& group, Part keys, CausalRows<T>& rows) const {
    KvTile<Cached, Operand<T>, 0> kv({call_.cached_dim(), call_.latent_dim, call_.cached_dim(), 0});
    const long last_run = (group.keys - 1) / kLanes * kLanes;
    for (long tile = keys.first; tile < keys.last; tile += kKeyTile) {
      kv.seek({0, std::min(kKeyTile, keys.last - tile)}, group.row_count(),
              [&](long key) { return latent_at<Cached>(call_, *group.span, std::min(tile + key, last_run)); });
      rows.attend(kv, tile, {0, group.row_count()});
    }
  }

  NO_INLINE void merge_split_groups() const {
    for (const LatentGroup& group : plan_.groups) {
      if (!group.is_split) continue;
      const Part own = team_.part(group.row_count());
      for (long i = own.first; i < own.last; ++i) {
        Softmax merged = new_softmax(1);
        for (long range = 0; range < group.ranges(); ++range) merged.merge(0, result_of(group, range), i);
        finish_row(merged, 0, group, group.rows.first + i);
      }
    }
    team_.wait();
  }

  void finish_row(const Softmax& merged, long index, const LatentGroup& group, long row) const {
    merged.write(index, cache_scale(call_.attention), call_.latent_dim, latent_of(group, row));
  }

  void expand_values(long head) const {
    static thread_local Scratch scratch;
    const long dim = call_.value_dim;
    T* const values = scratch.take<T>(tokens_ * dim);
    multiply_head(call_, call_.expand_value, head, dim, head_latents(head), tokens_, values);
    for (long token = 0; token < tokens_; ++token)
      std::copy_n(values + token * dim, dim, (T*)call_.attention.y + (plan_.batch_rows[token] * heads_ + head) * dim);
  }

  const LatentCall& call_;
  Team& team_;
  const LatentPlan plan_;
  const long heads_, tokens_, row_floats_;
  float* results_;
  T* latents_;  // [head, token, latent_dim]: a row's absorbed query, until its weighted sum of latents replaces that
};
