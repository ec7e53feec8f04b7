// The Python bindings of the attention kernels. module.cpp includes this file.
#pragma once

#define ATTENTION_FORMAT "(llllllf" NORM_FORMAT NORM_FORMAT ")"
#define ATTENTION_FIELDS(c) \
  &c.heads, &c.kv_heads, &c.head_dim, &c.window, &c.fp8_cache, &c.layer, &c.scale, \
      NORM_FIELDS(c.query_norm), NORM_FIELDS(c.key_norm)
#define BATCH_FORMAT "(llllllll)"
#define BATCH_FIELDS(c) \
  &c.spans, &c.span_count, &c.blocks, &c.cos, &c.sin, &c.rotary_pairs, &c.prefixes, &c.prefix_count

template <void (*AttentionKernels::*Kernel)(const AttentionCall&, Team&)>
PyObject* attention(PyObject*, PyObject* args) {
  AttentionCall c;
  Target target;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT ATTENTION_FORMAT BATCH_FORMAT "lllll", TARGET_FIELDS(target),
                        ATTENTION_FIELDS(c), BATCH_FIELDS(c), &c.qkv, &c.qkv_width, &c.pages, &c.block_tokens, &c.y))
    return nullptr;
  return run_in_team(target, 0, [&](Team& team) { (target.kernels().attention.*Kernel)(c, team); });
}

PyMethodDef attention_methods[] = {{"store", attention<&AttentionKernels::store>, METH_VARARGS, nullptr},
                                   {"attend", attention<&AttentionKernels::attend>, METH_VARARGS, nullptr},
                                   {}};
