// Runs whole decoder layers in one call. module.cpp includes this file, and vector_stack.py gives it the layers.
#pragma once

// The order must match MIXERS in vector_stack.py.
enum Mixer : long { kAttention, kLatentAttention, kGatedDelta };

// See LayerParts in interface.py. A layer uses only one of its three mixers, and only one of its two MLPs.
struct Layer {
  Mixer mixer;
  AttentionCall attention;
  LatentCall latent;
  DeltaCall delta;
  LinearCall qkv, out;
  int has_experts;
  LinearCall up, down;
  MoeCall moe;
  Norm out_norm, mlp_norm;
};

// `hidden` holds the layers' input, and is overwritten with their output.
struct StackCall {
  std::vector<Layer> layers;
  Adapters adapters;
  void *hidden, *qkv, *heads, *attended, *inner;
  long rows;
  int parallel_residual;
};

void run_mixer(const AttentionKernels& kernels, const Layer& layer, Team& team) {
  switch (layer.mixer) {
    case kAttention:
      kernels.store(layer.attention, team);
      return kernels.attend(layer.attention, team);
    case kLatentAttention:
      kernels.store_latent(layer.latent, team);
      return kernels.attend_latent(layer.latent, team);
    case kGatedDelta:
      return kernels.gated_delta(layer.delta, team);
  }
}

void run_layer(const Target& target, const StackCall& call, const Layer& layer, Team& team) {
  const KernelSet& kernels = target.kernels();
  auto linear = [&](LinearCall c, const void* x, const void* residual, void* y) {
    c.x = x, c.residual = residual, c.y = y;
    run_linear(kernels, c, call.adapters, team);
  };
  // A branch adds the residual itself, unless a norm comes between them.
  auto add_branch = [&](const Norm& norm, const void* residual, void* y, auto branch) {
    branch(norm.weight ? nullptr : residual, y);
    if (norm.weight) kernels.norm({norm, layer.qkv.inputs, y, residual, y, call.rows}, team);
  };

  linear(layer.qkv, call.hidden, nullptr, call.qkv);
  run_mixer(kernels.attention, layer, team);
  add_branch(layer.out_norm, call.hidden, call.attended,
             [&](const void* residual, void* y) { linear(layer.out, call.heads, residual, y); });

  const void* const mlp_input = call.parallel_residual ? call.hidden : call.attended;
  add_branch(layer.mlp_norm, call.attended, call.hidden, [&](const void* residual, void* y) {
    if (layer.has_experts) {
      MoeCall moe = layer.moe;
      moe.x = mlp_input, moe.residual = residual, moe.y = y;
      return run_moe(target.moe_kernels(), moe, team);
    }
    linear(layer.up, mlp_input, nullptr, call.inner);
    linear(layer.down, call.inner, residual, y);
  });
}

// `state` has the batch's tables and the layer's pages or slots.
bool parse_mixer(const Target& target, const StackCall& call, PyObject* fields, PyObject* state, Layer& layer) {
  auto parse_state = [&](AttentionCall& c) {
    c.qkv = call.qkv, c.qkv_width = layer.qkv.outputs, c.y = call.heads;
    return PyArg_ParseTuple(state, BATCH_FORMAT "ll", BATCH_FIELDS(c), &c.pages, &c.block_tokens);
  };
  if (layer.mixer == kAttention)
    return PyArg_Parse(fields, ATTENTION_FORMAT, ATTENTION_FIELDS(layer.attention)) && parse_state(layer.attention);
  if (layer.mixer == kLatentAttention) {
    layer.latent.kernels = &target.kernels();
    return PyArg_Parse(fields, LATENT_FORMAT, LATENT_FIELDS(layer.latent)) && parse_state(layer.latent.attention);
  }
  DeltaCall& c = layer.delta;
  c.projected = call.qkv, c.y = call.heads;
  return PyArg_Parse(fields, DELTA_FORMAT, DELTA_FIELDS(c)) &&
         PyArg_ParseTuple(state, "llll", &c.sequences, &c.sequence_count, &c.slots, &c.head_stride);
}

bool parse_layer(const Target& target, const StackCall& call, PyObject* fields, PyObject* state, Layer& layer) {
  PyObject *mixer, *mlp;
  if (!PyArg_ParseTuple(fields, "lO" LINEAR_FORMAT LINEAR_FORMAT "pO" NORM_FORMAT NORM_FORMAT, &layer.mixer, &mixer,
                        LINEAR_FIELDS(layer.qkv), LINEAR_FIELDS(layer.out), &layer.has_experts, &mlp,
                        NORM_FIELDS(layer.out_norm), NORM_FIELDS(layer.mlp_norm)) ||
      !parse_mixer(target, call, mixer, state, layer))
    return false;
  layer.qkv.rows = layer.out.rows = layer.up.rows = layer.down.rows = layer.moe.rows = call.rows;
  if (layer.has_experts) return PyArg_Parse(mlp, MOE_FORMAT, MOE_FIELDS(layer.moe));
  return PyArg_ParseTuple(mlp, LINEAR_FORMAT LINEAR_FORMAT, LINEAR_FIELDS(layer.up), LINEAR_FIELDS(layer.down));
}

PyObject* stack(PyObject*, PyObject* args) {
  StackCall c;
  PyObject *layers, *states;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT "O!O!p" ADAPTERS_FORMAT "(lllll)l", TARGET_FIELDS(target), &PyList_Type,
                        &layers, &PyList_Type, &states, &c.parallel_residual, ADAPTERS_FIELDS(c.adapters), &c.hidden,
                        &c.qkv, &c.heads, &c.attended, &c.inner, &c.rows))
    return nullptr;
  long common = 0;
  auto admit = [&](const LinearCall& linear) {
    common = std::max(common, linear_common_bytes(target.kernels(), linear, c.adapters));
    return check_adapters(linear, c.adapters);
  };
  c.layers.resize(PyList_Size(layers));
  for (size_t i = 0; i < c.layers.size(); ++i) {
    Layer& layer = c.layers[i];
    if (!parse_layer(target, c, PyList_GetItem(layers, i), PyList_GetItem(states, i), layer)) return nullptr;
    if (!admit(layer.qkv) || !admit(layer.out)) return nullptr;
    if (layer.has_experts)
      common = std::max(common, moe_common_bytes(target.moe_kernels(), layer.moe));
    else if (!admit(layer.up) || !admit(layer.down))
      return nullptr;
  }
  return run_in_team(target, common, [&](Team& team) {
    for (const Layer& layer : c.layers) run_layer(target, c, layer, team);
  });
}
