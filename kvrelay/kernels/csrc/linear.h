// A linear layer with its norm before it, and its bias, activation, gate and residual after it.
#pragma once
#include "multiply.h"

// Rows are taken in groups of about this size, which stay in the second-level cache while the panels go by.
constexpr long kRowGroupBytes = 384 << 10;

template <class T>
inline Vec times_sigmoid(Vec x, Vec of) {
  return x / (1 + exp2<T>(of * -kLog2E));
}

// Abramowitz and Stegun's formula 7.1.26 for the error function, which is good to 1.5e-7.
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

template <class T>
void linear(const LinearCall& call) {
  constexpr long kRows = kTileRows<T>, kLine = 64 / sizeof(T);
  const long words = ceil_div(call.inputs, kPerWord<T>);
  const long panels = ceil_div(call.outputs, call.gated ? kLanes : kPanel);
  // An odd number of cache lines a row keeps a tile's rows out of each other's cache sets.
  const long stride = (ceil_div(call.inputs, kLine) | 1) * kLine;
  const long group = std::max(8L, kRowGroupBytes / (long)(stride * sizeof(T) * kRows)) * kRows;
  static thread_local Scratch<T> scratch;
  T* const x = scratch.take(call.rows * stride);

#pragma omp parallel num_threads(call.threads)
  {
#pragma omp for schedule(static)
    for (long row = 0; row < call.rows; ++row) {
      x[row * stride + words * kPerWord<T> - 1] = T{};  // the other half of an odd row's last word
      normalize(call.norm, (const T*)call.x + row * call.inputs, x + row * stride, call.inputs);
    }
    for (long first = 0; first < call.rows; first += group) {
      const long last = std::min(first + group, call.rows);
#pragma omp for schedule(static) nowait
      for (long panel = 0; panel < panels; ++panel) {
        const float* weights = (const float*)call.panels + panel * words * kPanel;
        for (long row = first; row < last; row += kRows) {
          const long rows = std::min(kRows, last - row);
          alignas(64) float sums[kRows * kPanel];
          multiply_tile<T, false>(rows, x + row * stride, stride, weights, words, sums, kPanel);
          for (long i = 0; i < rows; ++i) finish<T>(call, row + i, panel, sums + i * kPanel);
        }
      }
    }
  }
}
