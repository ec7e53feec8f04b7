// The arguments of the attention kernels. calls.h includes this file.
#pragma once

// One sequence's rows in a batch, at positions start..end-1. Its block table begins at blocks[first_block].
struct Span {
  int32_t first_row, start, end, first_block;
};

// A compacted prefix, as compacted.py describes it. Its pages have the dtype and the size of the call's.
struct Prefix {
  const void* pool;              // [page, key or value, block_tokens, head_dim]
  const int32_t* pages;          // [entries]
  const float* biases;           // [entries, block_tokens]
  const int32_t* first_entries;  // [layers * kv_heads + 1]
  const int32_t* rows;           // [row_count]: the batch rows that follow this prefix, in rising order
  long entries, row_count;
};

struct AttentionCall {
  long heads, kv_heads, head_dim, window;  // window 0: attend to everything
  long fp8_cache;                          // whether the pages are FP8 E4M3, and not of the model's dtype
  long layer;                              // selects the layer's entries in a prefix
  long gated;                              // whether a gate for each output follows the queries in `qkv`
  const float* sinks;                      // [heads], or null
  float scale;
  Norm query_norm, key_norm;
  const Span* spans;
  const int32_t* blocks;
  const float *cos, *sin;  // [rows, rotary_pairs]
  const Prefix* prefixes;
  long span_count, rotary_pairs, prefix_count;
  const void* qkv;  // [rows, qkv_width]: queries at the front, keys and values at the back
  void* pages;      // [block, kv head, key or value, block_tokens, head_dim]
  void* y;          // [rows, heads * head_dim]
  long qkv_width, block_tokens;
};

// Multi-head latent attention. Its pages are [block, block_tokens, latent_dim + rope_dim].
struct LatentCall {
  AttentionCall attention;  // `head_dim` is that of a query, and `key_norm` is the latent's norm.
  long rope_dim, latent_dim, value_dim;
  long max_absorbed_queries;  // A longer span expands its context's keys and values instead.
  // Each of these has the weights of one head after another, and each head starts a new panel.
  LinearCall absorb_query, expand_key, expand_value;
  const KernelSet* kernels;

  long nope_dim() const { return attention.head_dim - rope_dim; }
  long cached_dim() const { return latent_dim + rope_dim; }
};

// One sequence's rows in a batch. Those after the first `stored_rows` are drafts. See recurrences_of in batch.py.
struct Recurrence {
  int32_t first_row, rows, stored_rows, slot, start;
};

// The gated delta rule. GatedDeltaSpec in interface.py describes a row of `projected`, and a key head's state.
struct DeltaCall {
  long key_heads, value_heads, key_dim, value_dim, taps;
  const float* convolution;             // [key_heads, taps, channels()]
  const float *decay_rate, *step_bias;  // [value_heads]
  Norm norm;
  const Recurrence* sequences;
  float* slots;  // [slot, key_heads, head_stride]
  long sequence_count, head_stride;
  const void* projected;
  void* y;  // [rows, value_heads * value_dim]

  long group() const { return value_heads / key_heads; }
  long channels() const { return 2 * key_dim + group() * value_dim; }  // These are a key head's query, key and values.
  long matrix_size() const { return key_dim * value_dim; }
  long state_size() const { return group() * matrix_size() + (taps - 1) * channels(); }
};

struct AttentionKernels {
  void (*store)(const AttentionCall&, Team&);
  void (*attend)(const AttentionCall&, Team&);
  void (*store_latent)(const LatentCall&, Team&);
  void (*attend_latent)(const LatentCall&, Team&);
  void (*gated_delta)(const DeltaCall&, Team&);
};
