// The parts that all kinds of softmax attention share: placing a head, and the online softmax.
#pragma once
#include "kv_tile.h"

// Applies the RoPE of the batch's `row` in place.
inline void rotate(const AttentionCall& call, long row, float* head) {
  const long pairs = call.rotary_pairs;
  for (long i = 0; i < pairs; i += kLanes) {
    long count = pairs - i;
    Vec cos = load(call.cos + row * pairs + i, count), sin = load(call.sin + row * pairs + i, count);
    Vec first = load(head + i, count), second = load(head + pairs + i, count);
    store(head + i, first * cos - second * sin, count);
    store(head + pairs + i, second * cos + first * sin, count);
  }
}

// Applies the norm to a query or key head, and then the RoPE of the batch's `row`.
template <class From, class To>
NO_INLINE void place_head(const AttentionCall& call, const Norm& norm, long row, const From* from, To* to) {
  alignas(64) float head[kMaxHeadDim];
  NormalizedRow(norm, from, call.head_dim).write(0, call.head_dim, head);
  rotate(call, row, head);
  convert(head, to, call.head_dim);
}

// Each row has its largest score so far, and the sums of its weights and of its weighted values relative to that score.
// Scores are in base 2. The memory belongs to the caller.
template <class T>
class OnlineSoftmax {
 public:
  static long floats_per_row(long head_dim) { return round_up(head_dim, kPanel) + 2 * kLanes; }

  OnlineSoftmax() = default;
  OnlineSoftmax(float* memory, long rows, long head_dim)
      : rows_(rows), width_(round_up(head_dim, kPanel)), outputs_(memory), totals_((Vec*)(memory + rows * width_)),
        peaks_(totals_ + rows) {}

  // Rows lie a whole number of panels apart.
  float* output(long row) const { return outputs_ + row * width_; }
  Vec peak(long row) const { return peaks_[row]; }

  NO_INLINE void clear() {
    std::memset(outputs_, 0, rows_ * width_ * sizeof(float));
    std::fill_n(totals_, rows_, Vec{});
    std::fill_n(peaks_, rows_, splat(kLowestPeak));
  }

  // Gives a cleared row a score that belongs to no value.
  void add_sink(long row, float score) {
    peaks_[row] = splat(std::max(score, kLowestPeak));
    totals_[row][0] = 1;
  }

  // Writes the first `count` outputs of a finished row, times `scale`.
  template <class To>
  NO_INLINE void write(long row, float scale, long count, To* y) const {
    const Vec factor = scale / sum_of_lanes(totals_[row]);
    for (long i = 0; i < count; i += kLanes) store(y + i, load(output(row) + i) * factor, count - i);
  }

  // Computes the weights of `count` scores, and rescales the row's earlier sums to the new maximum.
  // The largest lane of `peak` must be the largest of these scores and of peak(row).
  ALWAYS_INLINE void weigh(long row, Vec peak, const float* scores, long count, Operand<T>* weights) {
    peak = max_of_lanes(peak);
    Vec shrink = exp2<T>(peaks_[row] - peak), total = totals_[row] * shrink;
    for (long key = 0; key < count; key += kLanes) {
      Vec weight = exp2<T>(load(scores + key) - peak);
      store(weights + key, weight);
      total += weight;
    }
    peaks_[row] = peak;
    totals_[row] = total;
    float* const sums = output(row);
    for (long i = 0, width = width_; i < width; i += kPanel)
      store(sums + i, load(sums + i) * shrink), store(sums + i + kLanes, load(sums + i + kLanes) * shrink);
  }

  // Adds the keys of a row of `other` by log-sum-exp. Merging into a cleared row copies the other exactly.
  NO_INLINE void merge(long row, const OnlineSoftmax& other, long other_row) {
    const Vec peak = larger(peaks_[row], other.peaks_[other_row]);
    const Vec own = exp2<T>(peaks_[row] - peak), added = exp2<T>(other.peaks_[other_row] - peak);
    peaks_[row] = peak;
    totals_[row] = totals_[row] * own + other.totals_[other_row] * added;
    float *const sums = output(row), *const other_sums = other.output(other_row);
    for (long i = 0; i < width_; i += kLanes) store(sums + i, load(sums + i) * own + load(other_sums + i) * added);
  }

 private:
  static constexpr float kLowestPeak = -1e30f;  // It is finite, so that the difference of two peaks is never NaN.

  long rows_, width_;
  float* outputs_;
  Vec *totals_, *peaks_;
};
