// Runs whole decoder layers in one call. module.cpp includes this file, and vector_stack.py describes the layers.
#pragma once

struct Layer {
  AttentionCall attention;
  LinearCall qkv, out;
  bool has_experts;
  LinearCall up, down;  // without experts
  MoeCall moe;          // with experts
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
  AttentionCall attention = layer.attention;
  attention.qkv = call.qkv, attention.qkv_width = layer.qkv.outputs, attention.y = call.heads;
  kernels.attention.store(attention, team);
  kernels.attention.attend(attention, team);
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

// `fields` are those that the layer keeps, and `state` has its batch and pages for this call.
bool parse_layer(PyObject* fields, PyObject* state, Layer& layer) {
  PyObject *attention, *mlp;
  if (!PyArg_ParseTuple(fields, "O" LINEAR_FORMAT LINEAR_FORMAT "O" NORM_FORMAT NORM_FORMAT, &attention,
                        LINEAR_FIELDS(layer.qkv), LINEAR_FIELDS(layer.out), &mlp, NORM_FIELDS(layer.out_norm),
                        NORM_FIELDS(layer.mlp_norm)))
    return false;
  layer.has_experts = PyTuple_Size(mlp) == 1;
  return PyArg_Parse(attention, ATTENTION_FORMAT, ATTENTION_FIELDS(layer.attention)) &&
         PyArg_ParseTuple(state, BATCH_FORMAT "ll", BATCH_FIELDS(layer.attention), &layer.attention.pages,
                          &layer.attention.block_tokens) &&
         (layer.has_experts
              ? PyArg_ParseTuple(mlp, MOE_FORMAT, MOE_FIELDS(layer.moe))
              : PyArg_ParseTuple(mlp, LINEAR_FORMAT LINEAR_FORMAT, LINEAR_FIELDS(layer.up), LINEAR_FIELDS(layer.down)));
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
  auto prepare = [&](LinearCall& linear) {
    linear.rows = c.rows;
    common = std::max(common, linear_common_bytes(target.kernels(), linear, c.adapters));
    return check_adapters(linear, c.adapters);
  };
  c.layers.resize(PyList_Size(layers));
  for (size_t i = 0; i < c.layers.size(); ++i) {
    Layer& layer = c.layers[i];
    if (!parse_layer(PyList_GetItem(layers, i), PyList_GetItem(states, i), layer)) return nullptr;
    if (!prepare(layer.qkv) || !prepare(layer.out)) return nullptr;
    layer.moe.rows = c.rows;
    if (layer.has_experts)
      common = std::max(common, moe_common_bytes(target.moe_kernels(), layer.moe));
    else if (!prepare(layer.up) || !prepare(layer.down))
      return nullptr;
  }
  return run_in_team(target, common, [&](Team& team) {
    for (const Layer& layer : c.layers) run_layer(target, c, layer, team);
  });
}
