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

struct AttentionKernels {
  void (*store)(const AttentionCall&, Team&);
  void (*attend)(const AttentionCall&, Team&);
};
