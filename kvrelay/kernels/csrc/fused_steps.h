// The steps that every linear layer fuses: the norm before its product, and the bias, LoRA, activation and residual.
#pragma once
#include "multiply.h"

// Calls with at most this many rows give each thread one run of panels, so that it can prefetch all that it will read.
constexpr long kMemoryBoundRows = 32;

inline long panel_count(const LinearCall& call) { return ceil_div(call.outputs, call.gated ? kLanes : kPanel); }

// Returns a normalized row of the input in the order of the weight's columns, followed by zeros up to `padded`.
// It lasts until the thread's next call.
template <class T>
NO_INLINE float* gather_row(const LinearCall& call, long row, long padded) {
  static thread_local Scratch scratch;
  const int32_t* const order = call.storage.input_order;
  float *const columns = scratch.take<float>(padded + (order ? call.inputs : 0)), *const inputs = columns + padded;
  const long input_row = call.input_rows ? call.input_rows[row] : row;
  const NormalizedRow normalized(call.norm, (const T*)call.x + input_row * call.inputs, call.inputs);
  normalized.write(0, call.inputs, order ? inputs : columns);
  for (long i = 0; order && i < call.storage.columns; ++i) columns[i] = inputs[order[i]];
  std::fill(columns + call.storage.columns, columns + padded, 0.f);
  return columns;
}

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

// The constants must match SWIGLU_ALPHA and SWIGLU_LIMIT in interface.py. The operands' order keeps NaN.
template <class T>
inline Vec clamped_swiglu(Vec gate, Vec value) {
  constexpr float kAlpha = 1.702f, kLimit = 7;
  gate = smaller(splat(kLimit), gate);
  return times_sigmoid<T>(gate, kAlpha * gate) * (larger(splat(-kLimit), smaller(splat(kLimit), value)) + 1);
}

template <class T>
inline void write_output(const LinearCall& call, long row, long column, Vec y) {
  long at = row * call.outputs + column, count = call.outputs - column;
  if (call.residual) y += load((const T*)call.residual + at, count);
  call.float_output ? store((float*)call.y + at, y, count) : store((T*)call.y + at, y, count);
}

// Turns the sums of `rows` over one panel into outputs. A gated panel holds gates, then the values that they gate.
template <class T>
NO_INLINE void finish(const LinearCall call, Part rows, long panel, const float* sums) {
  for (long row = rows.first; row < rows.last; ++row, sums += kPanel) {
    Vec first = load(sums), second = load(sums + kLanes);
    if (call.bias) {
      first += load(call.bias + panel * kPanel);
      second += load(call.bias + panel * kPanel + kLanes);
    }
    if (call.updates && call.updates[row]) {
      const T* const update = (const T*)call.updates[row] + panel * (call.gated ? kLanes : kPanel);
      first += load(update), second += load(update + (call.gated ? call.outputs : kLanes));
    }
    if (call.activation == kClampedSwiglu) {
      write_output<T>(call, row, panel * kLanes, clamped_swiglu<T>(first, second));
    } else if (call.gated) {
      write_output<T>(call, row, panel * kLanes, activate<T>(call.activation, first) * second);
    } else {
      write_output<T>(call, row, panel * kPanel, activate<T>(call.activation, first));
      write_output<T>(call, row, panel * kPanel + kLanes, activate<T>(call.activation, second));
    }
  }
}
