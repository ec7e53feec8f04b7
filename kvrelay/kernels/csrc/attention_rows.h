// The queries of one task, and their causal attention to one tile of keys after another.
#pragma once
#include "softmax.h"

// A row is one query head of one token. The rows are in the thread's scratch memory, so it has one set at a time.
template <class T>
class CausalRows {
 public:
  using X = Operand<T>;
  using Softmax = OnlineSoftmax<T>;

  Softmax softmax;

  // `scale` turns the product of a query and a key into a score in base 2. A `window` of 0 covers every earlier key.
  NO_INLINE CausalRows(long rows, long query_stride, long value_dim, float scale, long window)
      : scale_(scale), window_(window), query_stride_(query_stride) {
    static thread_local Scratch position_scratch, scratch;
    const long softmax_floats = rows * Softmax::floats_per_row(value_dim);
    float* const memory = scratch.take<float>(softmax_floats + rows * query_stride / kPerWord<X>);
    positions_ = position_scratch.take<long>(rows);
    queries_ = (X*)(memory + softmax_floats);
    softmax = {memory, rows, value_dim};
    softmax.clear();
  }

  // The caller fills in these two for each row.
  long& position(long row) { return positions_[row]; }
  X* query(long row) { return queries_ + row * query_stride_; }

  // Returns the start of the run that has the oldest key which a query at `position` sees.
  long oldest_run(long position) const { return oldest_key(position) / kLanes * kLanes; }

  // Adds the tile that starts at the position `tile` to `rows`. Their positions must rise, unless all see all its keys.
  template <class Tile>
  void attend(const Tile& kv, long tile, Part rows) {
    alignas(64) float scores[kTileRows * kKeyTile];
    alignas(64) X weights[kTileRows * kKeyTile];
    for (long row = rows.first, count; row < rows.last; row += count) {
      count = kv.next_rows(rows.last - row);
      // Masked keys have a weight of zero, so leaving them out changes no bit.
      const Part keys{std::max(0L, oldest_run(position(row)) - tile),
                      std::min(kKeyTile, position(row + count - 1) + 1 - tile)};
      if (keys.first >= keys.last) continue;
      kv.score(count, query(row), keys, scores);
#pragma GCC unroll 1
      for (long i = 0; i < count; ++i) weigh(row + i, tile, keys, scores + i * kKeyTile, weights + i * kKeyTile);
      kv.add_values(count, weights, keys, softmax.output(row));
    }
  }

 private:
  long oldest_key(long position) const { return window_ ? std::max(0L, position + 1 - window_) : 0; }

  // Scales and masks a row's scores, and does one step of the online softmax.
  NO_INLINE void weigh(long row, long tile, Part keys, float* scores, X* weights) {
    const long at = position(row), oldest = std::max(0L, oldest_key(at) - tile), end = std::max(0L, at + 1 - tile);
    const Vec scale = splat(scale_);
    Vec peak = softmax.peak(row);
    for (long key = keys.first; key < keys.last; key += kLanes) {
      Vec score = load(scores + key) * scale;
      if (key < oldest || key + kLanes > end) {
        Bits index = kLaneIndex + (uint32_t)key;
        score = (index >= (uint32_t)oldest) & (index < (uint32_t)end) ? score : splat(-INFINITY);
      }
      store(scores + key, score);
      peak = larger(peak, score);
    }
    softmax.weigh(row, peak, scores + keys.first, keys.last - keys.first, weights + keys.first);
  }

  const float scale_;
  const long window_, query_stride_;
  long* positions_;
  X* queries_;
};
