// The steps that end in the residual stream, and that no product can fuse: a norm, and a weighted sum of rows.
#pragma once
#include "rows.h"

template <class T>
void norm_rows(const NormCall& call, Team& team) {
  static thread_local Scratch scratch;
  const long width = call.width;
  float* const normalized = scratch.take<float>(round_up(width, kLanes));
  const Part own = team.part(call.rows);
  for (long at = own.first * width; at < own.last * width; at += width) {
    NormalizedRow(call.norm, (const T*)call.x + at, width).write(0, width, normalized);
    for (long i = 0; call.residual && i < width; i += kLanes)
      store(normalized + i, load(normalized + i) + load((const T*)call.residual + at + i, width - i));
    convert(normalized, (T*)call.y + at, width);
    if (call.widened) convert((const T*)call.y + at, call.widened + at, width);
  }
  team.wait();
}

template <class T>
void sum_rows(const WeightedRow* terms, long count, long width, void* y) {
  for (long i = 0; i < width; i += kLanes) {
    Vec sum = {};
    for (const WeightedRow* term = terms; term != terms + count; ++term)
      sum = fma(load((const T*)term->row + i, width - i), splat(term->weight), sum);
    store((T*)y + i, sum, width - i);
  }
}
