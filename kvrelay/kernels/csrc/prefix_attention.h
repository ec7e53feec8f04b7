// Attention to compacted prefixes. It runs before the paged attention, whose softmax starts from its results.
#pragma once
#include "prefix_plan.h"
#include "softmax.h"

// A row is one query head of one token.
template <class T>
class PrefixAttention {
 public:
  using Softmax = OnlineSoftmax<T>;

  // All of the team's threads must construct this together. It returns when every result is ready.
  PrefixAttention(const AttentionCall& call, Team& team)
      : call_(call), plan_(call, team.size()), sharing_(call.heads / call.kv_heads),
        row_floats_(Softmax::floats_per_row(call.head_dim)),
        results_(team.allocate<float>(plan_.results * row_floats_)) {
    team.deal(plan_.task_starts.size() - 1, [&](long task) {
      for (long i = plan_.task_starts[task]; i < plan_.task_starts[task + 1]; ++i) attend(plan_.pieces[i]);
    });
  }

  // Merges a token's results for one KV head into the rows of `softmax` from `first_row`, if the token has a prefix.
  NO_INLINE void merge_into(Softmax& softmax, long first_row, long batch_row, long kv_head) const {
    plan_.for_pieces(batch_row, kv_head, [&](const PrefixPiece& piece, long token) {
      for (long i = 0; i < sharing_; ++i) softmax.merge(first_row + i, result_of(piece), token * sharing_ + i);
    });
  }

 private:
  using X = Operand<T>;

  Softmax result_of(const PrefixPiece& piece) const {
    return {results_ + piece.first_result * row_floats_, piece.tokens * sharing_, call_.head_dim};
  }

  NO_INLINE void attend(const PrefixPiece& piece) const {
    static thread_local Scratch scratch;
    const long rows = piece.tokens * sharing_, stride = query_stride(call_.head_dim);
    float* const memory = scratch.take<float>(rows * (row_floats_ + stride));
    X* const queries = (X*)(memory + rows * row_floats_);
    for (long row = 0; row < rows; ++row) {
      const long batch_row = piece.batch_rows[row / sharing_], head = piece.kv_head * sharing_ + row % sharing_;
      const T* query = (const T*)call_.qkv + batch_row * call_.qkv_width + head * call_.head_dim;
      place_head(call_, call_.query_norm, batch_row, query, queries + row * stride);
    }
    Softmax result = result_of(piece), range(memory, rows, call_.head_dim);
    result.clear();
    for (long first = piece.first; first < piece.last; first += kRangeEntries) {
      range.clear();
      const Part entries{first, std::min(first + kRangeEntries, piece.last)};
      with_paged_tile<T>(call_, [&](auto&& kv) { attend_to_range(kv, *piece.prefix, entries, queries, rows, range); });
      for (long row = 0; row < rows; ++row) result.merge(row, range, row);
    }
  }

  template <class Tile>
  void attend_to_range(Tile& kv, const Prefix& prefix, Part entries, const X* queries, long rows,
                       Softmax& range) const {
    const long end = entries.last * call_.block_tokens;
    alignas(64) float scores[kTileRows * kKeyTile];
    alignas(64) X weights[kTileRows * kKeyTile];
    for (long tile = entries.first * call_.block_tokens; tile < end; tile += kKeyTile) {
      const long count = std::min(kKeyTile, end - tile);
      // The keys past the range's end are only prefetched, and may be the next head's.
      kv.seek({0, count}, rows, [&](long key) {
        const long page = prefix.pages[std::min((tile + key) / call_.block_tokens, prefix.entries - 1)];
        const long slot = page * 2 * call_.block_tokens + (tile + key) % call_.block_tokens;
        return (const typename Tile::Cached*)prefix.pool + slot * call_.head_dim;
      });
      for (long row = 0, tile_rows; row < rows; row += tile_rows) {
        tile_rows = kv.next_rows(rows - row);
        kv.score(tile_rows, queries + row * query_stride(call_.head_dim), {0, count}, scores);
#pragma GCC unroll 1
        for (long i = 0; i < tile_rows; ++i)
          weigh(range, row + i, prefix.biases + tile, count, scores + i * kKeyTile, weights + i * kKeyTile);
        kv.add_values(tile_rows, weights, {0, count}, range.output(row));
      }
    }
  }

  NO_INLINE void weigh(Softmax& range, long row, const float* biases, long count, float* scores, X* weights) const {
    const Vec scale = splat(call_.scale * kLog2E * cache_scale(call_));
    Vec peak = range.peak(row);
    for (long key = 0; key < count; key += kLanes) {
      const Vec score = fma(load(scores + key), scale, load(biases + key) * kLog2E);
      store(scores + key, score);
      peak = larger(peak, score);
    }
    range.weigh(row, peak, scores, count, weights);
  }

  const AttentionCall& call_;
  const PrefixPlan plan_;
  const long sharing_, row_floats_;
  float* const results_;
};
