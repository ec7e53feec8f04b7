// Multi-head latent attention (MLA). The KV cache holds one latent and one RoPE key per token, shared by all heads.
//
// A row's bits do not depend on its batch or on the threads. They do depend on which of the two forms its span takes.
#pragma once
#include "latent_absorbed.h"
#include "latent_expanded.h"

// Absorption holds a latent for each head of each token, so it takes a large batch in parts of about this many.
constexpr long kAbsorbedLatents = 8192;

// FP8 pages get values that were rounded to the model's dtype first, as in the reference.
template <class T>
NO_INLINE void store_latent_row(const LatentCall& call, const Span& span, long position) {
  const AttentionCall& attention = call.attention;
  const long row = span.first_row + position - span.start, dim = call.cached_dim();
  const T* const from = (const T*)attention.qkv + (row + 1) * attention.qkv_width - dim;
  alignas(64) float placed[kMaxHeadDim];
  alignas(64) T rounded[kMaxHeadDim];
  NormalizedRow(attention.key_norm, from, call.latent_dim).write(0, call.latent_dim, placed);
  convert(from + call.latent_dim, placed + call.latent_dim, call.rope_dim);
  rotate(attention, row, placed + call.latent_dim);
  convert(placed, attention.fp8_cache ? rounded : latent_at<T>(call, span, position), dim);
  if (attention.fp8_cache) convert(rounded, latent_at<Fp8>(call, span, position), dim);
}

template <class T>
void store_latent(const LatentCall& call, Team& team) {
  share_tokens(call.attention, team, [&](const Span& span, long at) { store_latent_row<T>(call, span, at); });
}

template <class T>
void attend_latent(const LatentCall& call, Team& team) {
  const long heads = call.attention.heads;
  const Span* const end = call.attention.spans + call.attention.span_count;
  std::vector<const Span*> absorbed, expanded;
  long latents = 0;
  for (const Span* span = call.attention.spans; span != end; ++span) {
    const long tokens = span->end - span->start;
    if (tokens > call.max_absorbed_queries) {
      expanded.push_back(span);
    } else {
      absorbed.push_back(span);
      latents += tokens * heads;
    }
    if (latents >= kAbsorbedLatents || (latents && span + 1 == end)) {
      AbsorbedAttention<T>(call, absorbed, team).run();
      absorbed.clear();
      latents = 0;
    }
  }
  if (expanded.empty()) return;
  team.deal(expanded.size() * heads,
            [&](long task) { ExpandedAttention<T>(call, *expanded[task / heads], task % heads).run(); });
}
