// The arguments that Python passes to each kernel. Sizes count elements, and a `void*` points at the model's dtype.
#pragma once

// These headers come before any target pragma, so that no shared inline function is compiled for a wider processor.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "team.h"

#define ALWAYS_INLINE __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))

// g++ 11 is the first to know the AMX and AVX-VNNI instructions.
#define BUILDS_AMX (__GNUC__ >= 11)
#define BUILDS_AVX_VNNI (__GNUC__ >= 11)

constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }
constexpr long round_up(long a, long b) { return ceil_div(a, b) * b; }

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

// The order must match DTYPES in vector_calls.py.
enum Dtype : long { kFloat32, kBfloat16, kFloat16, kDtypeCount };

// A scale is of a Dtype, or is only a float's exponent (E8M0). The order must match SCALE_DTYPES in vector_panels.py.
constexpr long kExponentScale = kDtypeCount;

// The order must match KINDS in vector_panels.py.
enum WeightKind : long { kUnquantized, kInt8, kInt4, kFp8, kMxfp4 };

// The order must match ACTIVATIONS in vector_linear.py.
enum Activation : long { kNone, kSilu, kGelu, kGeluTanh, kRelu, kClampedSwiglu };

struct Norm {
  const float* weight;  // null: no norm
  const float* bias;    // null: no bias
  float eps;
  long centered;
};

// Says how a layer's weights are stored. Unquantized weights use only `kind` and `columns`.
struct Storage {
  long kind, columns;
  long group;                  // a multiple of 32 columns
  long scale_dtype, has_zeros;
  long vnni;                   // whether the integer product may use VNNI
  const int32_t* input_order;  // [columns]: the input that each column multiplies, or null
};

struct LinearCall {
  const uint8_t* const* panels;  // see multiply.h, then squeeze.h for bf16, narrow.h for float, or quantized_panel.h
  const float* bias;             // in the panels' column order, or null
  long inputs, outputs, activation, gated, float_output;
  Norm norm;
  Storage storage;
  long site;             // Adapters name the layer by this number. It is negative if they cannot.
  long first_output;     // This many of the weight's rows precede the panels. Adapters still count them.
  const void* x;         // [rows, inputs]
  const void* residual;  // [rows, outputs], or null
  void* y;               // [rows, outputs]
  long rows;
  const int32_t* input_rows = nullptr;   // [rows]: the row of `x` that each row reads, if not its own
  const void* const* updates = nullptr;  // [rows]: what LoRA adds to a row's products. It is null for a base row.
  const uint8_t* next_panel = nullptr;   // This is prefetched during the last panel, if it is not null.

  long weight_rows() const { return first_output + (gated ? 2 * outputs : outputs); }
};

// One module's LoRA update, as lora.h stores it. The layout must match `pack_adapter` in vector_lora.py.
struct LowRank {
  const uint8_t *a, *b;
  long inputs, rank, first_output, outputs;
};

// An adapter, and the rows of a batch that use it. The layout must match `adapter_table` in vector_lora.py.
struct AdapterRows {
  const LowRank* updates;     // by site, and then by first output
  const long* first_updates;  // [sites + 1]
  long sites;
  const int32_t* rows;  // in rising order
  long row_count;

  Part updates_at(long site) const {
    return site >= 0 && site < sites ? Part{first_updates[site], first_updates[site + 1]} : Part{0, 0};
  }
};

struct Adapters {
  const AdapterRows* first;
  long count;

  const AdapterRows* begin() const { return first; }
  const AdapterRows* end() const { return first + count; }
};

struct NormCall {
  Norm norm;
  long width;
  const void* x;         // [rows, width]
  const void* residual;  // [rows, width], or null
  void* y;               // [rows, width]
  long rows;
  float* widened = nullptr;  // [rows, width]: if not null, this gets a copy of `y`, after its rounding
};

// One term of a weighted sum of rows.
struct WeightedRow {
  const void* row;
  float weight;
};

struct KernelSet;

#include "moe_calls.h"

#include "attention_calls.h"

constexpr long kMaxTopLogprobs = 20;

// The values must match LogprobsMode in sampling.py.
enum LogprobsMode : int32_t { kNoLogprobs, kRawLogprobs, kProcessedLogprobs };

// These two layouts must match SETTINGS and RESULT in sampling.py.
struct SamplingSettings {
  uint32_t key[2];
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  int32_t has_penalty;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t has_bias, logprobs_mode, top_logprobs;
};

struct SampleResult {
  int32_t token, is_valid;
  float logprob;
  int32_t top_tokens[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
};

struct SampleCall {
  const float* logits;               // [rows, vocabulary]
  const int32_t *slots, *positions;  // [rows]
  const SamplingSettings* settings;  // [slots]
  int32_t* last_tokens;              // [slots]
  int32_t* counts;                   // [slots, vocabulary]
  const float* biases;               // [slots, vocabulary]
  SampleResult* results;             // [rows]
  long rows, vocabulary;
};

// The kernels that take a team return only when all of the team's threads have finished.
struct KernelSet {
  void (*linear)(const LinearCall&, Team&);
  long (*common_bytes)(const LinearCall&);  // The size of the team's common buffer for `linear`.
  // Computes some panels' outputs on the calling thread alone. The call has at most `group_rows` rows.
  void (*linear_panels)(const LinearCall&, Part panels);
  long group_rows, lanes, item_bytes;
  // Computes the adapters' updates in `memory`, which has `update_bytes`, and returns them for LinearCall::updates.
  const void* const* (*compute_updates)(const LinearCall&, Adapters, void* memory, Team&);
  long (*update_bytes)(const LinearCall&);
  void (*norm)(const NormCall&, Team&);
  void (*sum_rows)(const WeightedRow* terms, long count, long width, void* y);
  AttentionKernels attention;
  long (*pack)(const void* panel, long words, uint8_t* to);
  void (*weight_row)(const LinearCall&, long output, void* to);
  void (*sample)(const SampleCall&, Team&);
};

extern const KernelSet kAvx2Kernels[kDtypeCount], kAvx512Kernels[kDtypeCount];
extern const KernelSet kAvx512Bf16Kernels, kAmxKernels;
