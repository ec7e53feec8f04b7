// The Python module. It takes addresses rather than tensors, so it outlives torch upgrades; vector.py checks them.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <emmintrin.h>

#include <new>

#include "calls.h"

namespace {

static_assert(sizeof(void*) == sizeof(long), "addresses are parsed as longs");

const KernelSet& kernel_set(long lanes, int bf16) { return (lanes == 16 ? kAvx512Kernels : kAvx2Kernels)[bf16]; }

template <class Call>
PyObject* run_without_gil(void (*kernel)(const Call&), const Call& call) {
  PyThreadState* thread = PyEval_SaveThread();
  bool out_of_memory = false;
  try {
    kernel(call);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(thread);
  return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

#define NORM_FORMAT "(llfl)"
#define NORM_FIELDS(norm) &norm.weight, &norm.bias, &norm.eps, &norm.centered

PyObject* linear(PyObject*, PyObject* args) {
  LinearCall c;
  long lanes;
  int bf16;
  if (!PyArg_ParseTuple(args, "(lpl)(lllllll" NORM_FORMAT ")llll", &lanes, &bf16, &c.threads, &c.panels, &c.bias,
                        &c.inputs, &c.outputs, &c.activation, &c.gated, &c.float_output, NORM_FIELDS(c.norm), &c.x,
                        &c.residual, &c.y, &c.rows))
    return nullptr;
  return run_without_gil(kernel_set(lanes, bf16).linear, c);
}

template <void (*KernelSet::*Kernel)(const AttentionCall&)>
PyObject* attention(PyObject*, PyObject* args) {
  AttentionCall c;
  long lanes;
  int bf16;
  if (!PyArg_ParseTuple(args, "(lpl)(llllf" NORM_FORMAT NORM_FORMAT ")(llllll)lllll", &lanes, &bf16, &c.threads,
                        &c.heads, &c.kv_heads, &c.head_dim, &c.window, &c.scale, NORM_FIELDS(c.query_norm),
                        NORM_FIELDS(c.key_norm), &c.spans, &c.span_count, &c.blocks, &c.cos, &c.sin, &c.rotary_pairs,
                        &c.qkv, &c.qkv_width, &c.pages, &c.block_tokens, &c.y))
    return nullptr;
  return run_without_gil(kernel_set(lanes, bf16).*Kernel, c);
}

// Runs of bytes, each at its own address, and one buffer in which they lie end to end.
struct CopyCall {
  char* const* places;
  const long* sizes;
  long count;
  char* packed;
  int unpack;
};

// Writes past the cache, so that the destination is not first read, and meanwhile fetches the `next` source.
void copy_run(char* to, const char* from, long size, const char* next) {
  long done = 0;
  for (; (long)to % 16 == 0 && done + 64 <= size; done += 64) {
    _mm_prefetch(next + done, _MM_HINT_T1);
    for (long i = done; i < done + 64; i += 16)
      _mm_stream_si128((__m128i*)(to + i), _mm_loadu_si128((const __m128i*)(from + i)));
  }
  std::memcpy(to + done, from + done, size - done);
}

void copy_runs(const CopyCall& call) {
  char* packed = call.packed;
  for (long run = 0; run < call.count; packed += call.sizes[run++]) {
    if (call.unpack)
      copy_run(call.places[run], packed, call.sizes[run], packed + call.sizes[run]);
    else
      copy_run(packed, call.places[run], call.sizes[run], call.places[std::min(run + 1, call.count - 1)]);
  }
  _mm_sfence();
}

PyObject* copy(PyObject*, PyObject* args) {
  CopyCall c;
  if (!PyArg_ParseTuple(args, "llllp", &c.places, &c.sizes, &c.count, &c.packed, &c.unpack)) return nullptr;
  return run_without_gil(copy_runs, c);
}

PyObject* widest_lanes(PyObject*, PyObject*) {
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return PyLong_FromLong(avx512 ? 16 : avx2 ? 8 : 0);
}

PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, nullptr},
                         {"store", attention<&KernelSet::store>, METH_VARARGS, nullptr},
                         {"attend", attention<&KernelSet::attend>, METH_VARARGS, nullptr},
                         {"copy", copy, METH_VARARGS, nullptr},
                         {"widest_lanes", widest_lanes, METH_NOARGS, nullptr},
                         {}};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_vector", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__vector() { return PyModule_Create(&module); }
