// The steps that both forms of multi-head latent attention (MLA) share.
#pragma once
#include "attention_rows.h"

// Returns the latent at `position`. The RoPE key follows it.
template <class T>
inline T* latent_at(const LatentCall& call, const Span& span, long position) {
  const long tokens = call.attention.block_tokens, block = call.attention.blocks[span.first_block + position / tokens];
  return (T*)call.attention.pages + (block * tokens + position % tokens) * call.cached_dim();
}

template <class T>
inline const T* latent_query(const LatentCall& call, long batch_row, long head) {
  return (const T*)call.attention.qkv + batch_row * call.attention.qkv_width + head * call.attention.head_dim;
}

// Writes `count` values as they are, and then the rotated part of a head's query.
template <class T>
NO_INLINE void join_query(const LatentCall& call, const T* unrotated, long count, long batch_row, long head,
                          Operand<T>* to) {
  alignas(64) float query[kMaxHeadDim + 1];
  convert(unrotated, query, count);
  convert(latent_query<T>(call, batch_row, head) + call.nope_dim(), query + count, call.rope_dim);
  rotate(call.attention, batch_row, query + count);
  query[count + call.rope_dim] = 0;  // A query of odd size ends with half a word of bf16.
  convert(query, to, round_up(count + call.rope_dim, 2));
}

// Multiplies `x`, [rows, layer.inputs], by one head's weights on this thread alone, and writes `y`, [rows, outputs].
template <class T>
NO_INLINE void multiply_head(const LatentCall& call, LinearCall layer, long head, long outputs, const T* x, long rows,
                             T* y) {
  const long panels = ceil_div(outputs, kPanel);
  layer.panels += head * panels, layer.outputs = outputs;
  for (long first = 0; first < rows; first += kGroupRows) {
    layer.x = x + first * layer.inputs, layer.y = y + first * outputs, layer.rows = std::min(kGroupRows, rows - first);
    call.kernels->linear_panels(layer, {0, panels});
  }
}
