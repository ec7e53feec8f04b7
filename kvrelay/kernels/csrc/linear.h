// A linear layer, fused with the norm before it and the bias, activation, gate and residual after it.
#pragma once
#include "narrow.h"
#include "squeeze.h"

// Rows are processed in groups of about this size, which stay in the L2 cache while every panel is applied.
constexpr long kRowGroupBytes = 384 << 10;

template <class T>
inline Vec times_sigmoid(Vec x, Vec of) {
  return x / (1 + exp2<T>(of * -kLog2E));
}

// GELU uses Abramowitz and Stegun's formula 7.1.26 for the error function, which is accurate to 1.5e-7.
template <class T>
inline Vec gelu(Vec x) {
  Vec z = larger(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  Vec tail = 0.5f * series * exp2<T>(z * z * -kLog2E);
  return x * (x < 0 ? tail : 1 - tail);
}

template <class T>
inline Vec activate(long activation, Vec x) {
  switch (activation) {
    case kSilu: return times_sigmoid<T>(x, x);
    case kGelu: return gelu<T>(x);
    case kGeluTanh: return times_sigmoid<T>(x, 1.595769122f * (x + 0.044715f * x * x * x));
    case kRelu: return larger(Vec{}, x);
    default: return x;
  }
}

template <class T>
inline void write_output(const LinearCall& call, long row, long column, Vec y) {
  long at = row * call.outputs + column, count = call.outputs - column;
  if (call.residual) y += load((const T*)call.residual + at, count);
  call.float_output ? store((float*)call.y + at, y, count) : store((T*)call.y + at, y, count);
}

// Turns one row's sums over one panel into outputs. A gated panel holds gates, then the values that they gate.
template <class T>
inline void finish(const LinearCall& call, long row, long panel, const float* sums) {
  Vec first = load(sums), second = load(sums + kLanes);
  if (call.bias) {
    first += load(call.bias + panel * kPanel);
    second += load(call.bias + panel * kPanel + kLanes);
  }
  first = activate<T>(call.activation, first);
  if (call.gated) return write_output<T>(call, row, panel * kLanes, first * second);
  write_output<T>(call, row, panel * kPanel, first);
  write_output<T>(call, row, panel * kPanel + kLanes, activate<T>(call.activation, second));
}

// A panel has an even number of words.
template <class T>
inline long words_of(const LinearCall& call) {
  return round_up(ceil_div(call.inputs, kPerWord<T>), 2);
}

// Multiplies `rows` of `x` by one panel. `kept` is scratch space for one uncompressed panel.
template <class T>
inline void apply_panel(const LinearCall& call, long panel, const T* x, long stride, Part rows, float* kept) {
  constexpr long kRows = kTileRows<T>;
  const long words = words_of<T>(call);
  const uint8_t* stored = call.panels[panel];
  for (long row = rows.first; row < rows.last; row += kRows) {
    const long count = std::min(kRows, rows.last - row);
    alignas(64) float sums[kRows * kPanel];
    if constexpr (kPerWord<T> == 1)
      with_weights(stored, [&](const auto* weights) {
        multiply_tile<T, false>(count, x + row * stride, stride, weights, words, sums, kPanel, [weights](long word) {
          const float* const ahead = (const float*)(weights + word * kPanel) + kPrefetchWords;
          for (size_t byte = 0; byte < kPanel * sizeof *weights; byte += 64) prefetch(ahead + byte / 4);
        });
      });
    else if (row > rows.first)
      multiply_tile<T, false>(count, x + row * stride, stride, kept, words, sums, kPanel, [](long) {});
    else if (row + kRows < rows.last)
      multiply_squeezed<true>(count, x + row * stride, stride, stored, words, sums, kept);
    else
      multiply_squeezed<false>(count, x + row * stride, stride, stored, words, sums, nullptr);
    for (long i = 0; i < count; ++i) finish<T>(call, row + i, panel, sums + i * kPanel);
  }
}

template <class T>
void linear(const LinearCall& call, Team& team) {
  constexpr long kRows = kTileRows<T>, kLine = 64 / sizeof(T);
  const long words = words_of<T>(call);
  // A stride of an odd number of cache lines keeps a tile's rows in different cache sets.
  const long stride = (ceil_div(call.inputs, kLine) | 1) * kLine;
  const long group = std::max(8L, kRowGroupBytes / (long)(stride * sizeof(T) * kRows)) * kRows;
  static thread_local Scratch row_scratch, panel_scratch;
  float* const kept = panel_scratch.take<float>(words * kPanel);

  // With few rows, it is faster for every thread to normalize them all than to wait at a barrier.
  const bool apart = call.rows <= 2 * kRows;
  T* const x = apart ? row_scratch.take<T>(call.rows * stride) : (T*)team.common();
  const Part own_rows = apart ? Part{0, call.rows} : team.part(call.rows);
  for (long row = own_rows.first; row < own_rows.last; ++row) {
    std::fill(x + row * stride + call.inputs, x + row * stride + words * kPerWord<T>, T{});
    normalize(call.norm, (const T*)call.x + row * call.inputs, x + row * stride, call.inputs);
  }
  if (!apart) team.wait();

  const long panels = ceil_div(call.outputs, call.gated ? kLanes : kPanel);
  if (apart) {  // This case is memory-bound, so each thread reads one long contiguous run of panels.
    const Part own = team.part(panels);
    for (long panel = own.first; panel < own.last; ++panel) apply_panel(call, panel, x, stride, own_rows, kept);
    return team.wait();
  }
  team.deal(ceil_div(call.rows, group) * panels, [&](long task) {
    const long first = task / panels * group;
    apply_panel(call, task % panels, x, stride, {first, std::min(first + group, call.rows)}, kept);
  });
}

// Stores an uncompressed panel in `linear`'s format, and returns its size. `to` is zeroed memory of that size, or null.
template <class T>
long pack(const void* panel, long words, uint8_t* to) {
  if constexpr (kPerWord<T> == 2) return squeeze_panel((const uint16_t*)panel, words / 2, to);
  return narrow_panel((const float*)panel, words, to);
}

// Copies the weights of one output of an ungated layer, padded to whole words.
template <class T>
void weight_row(const LinearCall& call, long output, void* to) {
  const uint8_t* panel = call.panels[output / kPanel];
  const long column = output % kPanel, words = words_of<T>(call);
  if constexpr (kPerWord<T> == 2)
    expand(panel, words, [&](long word, Vec first, Vec last) {
      ((uint32_t*)to)[word] = ((Bits)(column < kLanes ? first : last))[column % kLanes];
    });
  else
    with_weights(panel, [&](const auto* weights) {
      for (long word = 0; word < words; ++word)
        ((float*)to)[word] = load(weights + word * kPanel + column / kLanes * kLanes)[column % kLanes];
    });
}
