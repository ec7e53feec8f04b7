// The arguments of a mixture of experts (MoE). calls.h includes this file, and moe.cpp defines its functions.
#pragma once

// See RouterSpec in interface.py.
struct Router {
  LinearCall logits;         // This layer is float32. A last output after the experts' is the shared expert's gate.
  const float* choice_bias;  // [experts], or null
  long experts, sigmoid, active, groups, active_groups, scores_per_group, normalized;
  float scale;
};

struct Expert {
  LinearCall up, down;
};

struct MoeCall {
  Norm norm;
  Router router;
  Part held;
  const Expert* experts;  // one for each of `held`
  const Expert* shared;   // or null
  const void* x;          // [rows, hidden]
  const void* residual;   // [rows, hidden], or null
  void* y;                // [rows, hidden]
  long rows;
};

// The router runs on `float_kernels`, which are the same instruction set's for float32.
struct MoeKernels {
  const KernelSet &kernels, &float_kernels;
};

// Returns the size of the team's common buffer for `run_moe`.
long moe_common_bytes(MoeKernels, const MoeCall&);
void run_moe(MoeKernels, const MoeCall&, Team&);
