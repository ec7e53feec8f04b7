// The Python bindings of the attention kernels. module.cpp includes this file.
#pragma once

#define ATTENTION_FORMAT "(llllllllf" NORM_FORMAT NORM_FORMAT ")"
#define ATTENTION_FIELDS(c) \
  &c.heads, &c.kv_heads, &c.head_dim, &c.window, &c.fp8_cache, &c.layer, &c.gated, &c.sinks, &c.scale, \
      NORM_FIELDS(c.query_norm), NORM_FIELDS(c.key_norm)
#define BATCH_FORMAT "(llllllll)"
#define BATCH_FIELDS(c) \
  &c.spans, &c.span_count, &c.blocks, &c.cos, &c.sin, &c.rotary_pairs, &c.prefixes, &c.prefix_count
#define TENSORS_FORMAT "lllll"
#define TENSORS_FIELDS(c) &c.qkv, &c.qkv_width, &c.pages, &c.block_tokens, &c.y
#define LATENT_FORMAT "(" ATTENTION_FORMAT "llll" LINEAR_FORMAT LINEAR_FORMAT LINEAR_FORMAT ")"
#define LATENT_FIELDS(c) \
  ATTENTION_FIELDS(c.attention), &c.rope_dim, &c.latent_dim, &c.value_dim, &c.max_absorbed_queries, \
      LINEAR_FIELDS(c.absorb_query), LINEAR_FIELDS(c.expand_key), LINEAR_FIELDS(c.expand_value)
#define DELTA_FORMAT "(llllllll" NORM_FORMAT ")"
#define DELTA_FIELDS(c) \
  &c.key_heads, &c.value_heads, &c.key_dim, &c.value_dim, &c.taps, &c.convolution, &c.decay_rate, &c.step_bias, \
      NORM_FIELDS(c.norm)

template <void (*AttentionKernels::*Kernel)(const AttentionCall&, Team&)>
PyObject* attention(PyObject*, PyObject* args) {
  AttentionCall c;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT ATTENTION_FORMAT BATCH_FORMAT TENSORS_FORMAT, TARGET_FIELDS(target),
                        ATTENTION_FIELDS(c), BATCH_FIELDS(c), TENSORS_FIELDS(c)))
    return nullptr;
  return run_in_team(target, 0, [&](Team& team) { (target.kernels().attention.*Kernel)(c, team); });
}

template <void (*AttentionKernels::*Kernel)(const LatentCall&, Team&)>
PyObject* latent_attention(PyObject*, PyObject* args) {
  LatentCall c{};
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT LATENT_FORMAT BATCH_FORMAT TENSORS_FORMAT, TARGET_FIELDS(target),
                        LATENT_FIELDS(c), BATCH_FIELDS(c.attention), TENSORS_FIELDS(c.attention)))
    return nullptr;
  c.kernels = &target.kernels();
  return run_in_team(target, 0, [&](Team& team) { (target.kernels().attention.*Kernel)(c, team); });
}

PyObject* gated_delta(PyObject*, PyObject* args) {
  DeltaCall c;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT DELTA_FORMAT "llllll", TARGET_FIELDS(target), DELTA_FIELDS(c), &c.sequences,
                        &c.sequence_count, &c.slots, &c.head_stride, &c.projected, &c.y))
    return nullptr;
  return run_in_team(target, 0, [&](Team& team) { target.kernels().attention.gated_delta(c, team); });
}

PyMethodDef attention_methods[] = {
    {"store", attention<&AttentionKernels::store>, METH_VARARGS, nullptr},
    {"attend", attention<&AttentionKernels::attend>, METH_VARARGS, nullptr},
    {"store_latent", latent_attention<&AttentionKernels::store_latent>, METH_VARARGS, nullptr},
    {"attend_latent", latent_attention<&AttentionKernels::attend_latent>, METH_VARARGS, nullptr},
    {"gated_delta", gated_delta, METH_VARARGS, nullptr},
    {}};
