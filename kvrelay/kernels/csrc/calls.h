// The arguments that Python passes to each kernel. Sizes count elements, and a `void*` points at the model's dtype.
#pragma once

// These headers come before any target pragma, so that no shared inline function is compiled for a wider processor.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

#include "team.h"

#define ALWAYS_INLINE __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))

// g++ 11 is the first to know the AMX and AVX-VNNI instructions.
#define BUILDS_AMX (__GNUC__ >= 11)
#define BUILDS_AVX_VNNI (__GNUC__ >= 11)

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

// The order must match DTYPES in vector_calls.py.
enum Dtype : long { kFloat32, kBfloat16, kFloat16, kDtypeCount };

// The order must match KINDS in vector_panels.py.
enum WeightKind : long { kUnquantized, kInt8, kInt4, kFp8 };

// The order must match ACTIVATIONS in vector_linear.py.
enum Activation : long { kNone, kSilu, kGelu, kGeluTanh, kRelu };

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
  const void* x;         // [rows, inputs]
  const void* residual;  // [rows, outputs], or null
  void* y;               // [rows, outputs]
  long rows;
};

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
  AttentionKernels attention;
  long (*pack)(const void* panel, long words, uint8_t* to);
  void (*weight_row)(const LinearCall&, long output, void* to);
  void (*sample)(const SampleCall&, Team&);
};

extern const KernelSet kAvx2Kernels[kDtypeCount], kAvx512Kernels[kDtypeCount];
extern const KernelSet kAvx512Bf16Kernels, kAmxKernels;
