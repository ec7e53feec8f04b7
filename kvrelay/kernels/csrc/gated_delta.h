// Linear attention by the gated delta rule: the causal convolution, the recurrence and the gated norm.
//
// A task is one key head of one sequence, with that head's value heads. All of its arithmetic is in float.
#pragma once
#include "delta_recurrence.h"
#include "fused_steps.h"

constexpr long kDeltaChunkRows = 64;  // A task prepares this many rows at a time, so that they stay in the L2 cache.
constexpr float kL2NormEps = 1e-6f;

inline float* state_of(const DeltaCall& call, const Recurrence& sequence, long key_head) {
  return call.slots + (sequence.slot * call.key_heads + key_head) * call.head_stride;
}

// A negligible decay factor becomes zero. It would make the state subnormal, which is very slow on some processors.
inline float decay_of(float rate, float step) {
  constexpr float kLinearFrom = 20, kNegligibleFrom = 50;
  const float softplus = step > kLinearFrom ? step : std::log1p(std::exp(step));
  return rate * softplus > kNegligibleFrom ? 0 : std::exp(-rate * softplus);
}

// Scales a vector in place to have this `length`.
NO_INLINE inline void set_length(float* x, long count, float length) {
  Vec squares = {};
  for (long i = 0; i < count; i += kLanes) squares = fma(load(x + i, count - i), load(x + i, count - i), squares);
  const float scale = length / std::sqrt(sum_of_lanes(squares)[0] + kL2NormEps);
  for (long i = 0; i < count; i += kLanes) store(x + i, load(x + i, count - i) * scale, count - i);
}

// Writes one row of the convolution, after SiLU and the L2 norms. `inputs` and `weights` are [taps, channels].
NO_INLINE inline void convolve_row(const DeltaCall& call, const float* inputs, const float* weights, float* mixed) {
  const long channels = call.channels(), taps = call.taps;
  for (long i = 0; i < channels; i += kLanes) {
    Vec sum = {};
    for (long tap = 0, at = i; tap < taps; ++tap, at += channels)
      sum = fma(load(inputs + at, channels - i), load(weights + at, channels - i), sum);
    store(mixed + i, times_sigmoid<float>(sum, sum));
  }
  set_length(mixed, call.key_dim, 1 / std::sqrt((float)call.key_dim));
  set_length(mixed + call.key_dim, call.key_dim, 1);
}

template <class T>
class DeltaHead {
 public:
  // `next_state` is prefetched, unless it is null.
  DeltaHead(const DeltaCall& call, const Recurrence& sequence, long key_head, const float* next_state)
      : call_(call), sequence_(sequence), key_head_(key_head), channels_(call.channels()),
        mixed_stride_(round_up(channels_, kLanes) + kStrip), output_stride_(round_up(call.value_dim, kStrip)),
        prefetcher_(next_state ? ByteRange{next_state, call.state_size() * 4} : ByteRange{&call, 0},
                    2 * call.group() * call.key_dim * ceil_div(call.value_dim, kInPlaceStrip)) {
    static thread_local Scratch scratch;
    mixed_ = scratch.take<float>(kDeltaChunkRows * (mixed_stride_ + output_stride_ + channels_) + history_size());
    outputs_ = mixed_ + kDeltaChunkRows * mixed_stride_;
    inputs_ = outputs_ + kDeltaChunkRows * output_stride_;
  }

  NO_INLINE void run() {
    float* const state = state_of(call_, sequence_, key_head_);
    const long first_draft = sequence_.first_row + sequence_.stored_rows, end = sequence_.first_row + sequence_.rows;
    if (sequence_.start == 0) std::fill_n(state, call_.state_size(), 0.f);
    advance(state, {sequence_.first_row, first_draft});
    if (first_draft == end) return;
    static thread_local Scratch scratch;
    float* const copy = scratch.take<float>(call_.state_size());
    std::copy_n(state, call_.state_size(), copy);
    advance(copy, {first_draft, end});
  }

 private:
  // These are the columns where each part of a row of `projected` starts. The queries start it.
  long keys_column() const { return call_.key_heads * call_.key_dim; }
  long values_column() const { return 2 * keys_column(); }
  long gates_column() const { return values_column() + call_.value_heads * call_.value_dim; }
  long betas_column() const { return gates_column() + call_.value_heads * call_.value_dim; }
  long steps_column() const { return betas_column() + call_.value_heads; }

  const T* projected(long row) const { return (const T*)call_.projected + row * (steps_column() + call_.value_heads); }
  long history_size() const { return (call_.taps - 1) * channels_; }

  NO_INLINE void advance(float* state, Part rows) {
    for (long first = rows.first; first < rows.last; first += kDeltaChunkRows) {
      const Part chunk{first, std::min(first + kDeltaChunkRows, rows.last)};
      convolve(state + call_.group() * call_.matrix_size(), chunk);
      for (long member = 0; member < call_.group(); ++member) {
        recur(state + member * call_.matrix_size(), member, chunk);
        write_outputs(key_head_ * call_.group() + member, chunk);
      }
    }
  }

  // Fills `mixed_`, and leaves the convolution's last inputs in `history`.
  void convolve(float* history, Part rows) {
    const long count = rows.last - rows.first, dim = call_.key_dim, values = call_.group() * call_.value_dim;
    std::copy_n(history, history_size(), inputs_);
    for (long i = 0; i < count; ++i) {
      const T* const from = projected(rows.first + i);
      float* const to = inputs_ + history_size() + i * channels_;
      convert(from + key_head_ * dim, to, dim);
      convert(from + keys_column() + key_head_ * dim, to + dim, dim);
      convert(from + values_column() + key_head_ * values, to + 2 * dim, values);
    }
    std::copy_n(inputs_ + count * channels_, history_size(), history);
    const float* const weights = call_.convolution + key_head_ * call_.taps * channels_;
    for (long i = 0; i < count; ++i) convolve_row(call_, inputs_ + i * channels_, weights, mixed_ + i * mixed_stride_);
  }

  // Advances the matrix of one of the key head's value heads, and fills `outputs_`.
  void recur(float* matrix, long member, Part rows) {
    const long count = rows.last - rows.first, head = key_head_ * call_.group() + member;
    float decays[kDeltaChunkRows], betas[kDeltaChunkRows];
    for (long i = 0; i < count; ++i) {
      const T* const row = projected(rows.first + i);
      const float step = load(row + steps_column() + head, 1)[0], beta = load(row + betas_column() + head, 1)[0];
      decays[i] = decay_of(call_.decay_rate[head], step + call_.step_bias[head]);
      betas[i] = 1 / (1 + std::exp(-beta));
      const T* const gates = row + gates_column() + head * call_.value_dim;
      for (long column = 0; column < call_.value_dim; column += 64 / sizeof(T)) prefetch(gates + column);
    }
    const float *const keys = mixed_ + call_.key_dim, *const values = keys + call_.key_dim + member * call_.value_dim;
    const DeltaTokens tokens{count, mixed_, keys, values, mixed_stride_, decays, betas, outputs_, output_stride_};
    advance_matrix(matrix, call_.key_dim, call_.value_dim, tokens, prefetcher_);
  }

  void write_outputs(long head, Part rows) const {
    const long dim = call_.value_dim;
    float* output = outputs_;
    for (long row = rows.first; row < rows.last; ++row, output += output_stride_) {
      NormalizedRow(call_.norm, output, dim).write(0, dim, output);
      const T* const gates = projected(row) + gates_column() + head * dim;
      T* const y = (T*)call_.y + (row * call_.value_heads + head) * dim;
      for (long i = 0; i < dim; i += kLanes) {
        const Vec gate = load(gates + i, dim - i);
        store(y + i, load(output + i) * times_sigmoid<T>(gate, gate), dim - i);
      }
    }
  }

  const DeltaCall& call_;
  const Recurrence& sequence_;
  const long key_head_, channels_, mixed_stride_, output_stride_;
  StatePrefetcher prefetcher_;
  float* inputs_;   // [taps - 1 + rows, channels]
  float* mixed_;    // [rows, mixed_stride]: the query, the key and the values
  float* outputs_;  // [rows, output_stride]
};

template <class T>
void gated_delta(const DeltaCall& call, Team& team) {
  std::vector<const Recurrence*> streams, prefills;
  for (const Recurrence* sequence = call.sequences; sequence != call.sequences + call.sequence_count; ++sequence)
    (sequence->stored_rows <= kInPlaceTokens ? streams : prefills).push_back(sequence);
  const long heads = call.key_heads;

  // Decode is memory-bound. Each thread has one run of its tasks, so that it can prefetch each next state.
  const Part own = team.part(streams.size() * heads);
  for (long task = own.first, next = task + 1; task < own.last; task = next++) {
    const float* const next_state = next < own.last ? state_of(call, *streams[next / heads], next % heads) : nullptr;
    DeltaHead<T>(call, *streams[task / heads], task % heads, next_state).run();
  }
  team.deal(prefills.size() * heads,
            [&](long task) { DeltaHead<T>(call, *prefills[task / heads], task % heads, nullptr).run(); });
}
