// The Python extension. It takes addresses, which its callers check, so it does not depend on torch's version.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <immintrin.h>
#include <sys/syscall.h>

#include <new>

#include "calls.h"

namespace {

static_assert(sizeof(void*) == sizeof(long), "addresses are parsed as longs");

// Every processor with these two has F16C too, which the kernels also use.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

// Linux lets a process use the tiles only after it has asked to.
bool has_amx() {
#if BUILDS_AMX
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return has_avx512_bf16() && __builtin_cpu_supports("amx-tile") && __builtin_cpu_supports("amx-bf16") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_avx512_vnni() { return __builtin_cpu_supports("avx512vnni"); }

bool has_avx_vnni() {
#if BUILDS_AVX_VNNI
  return __builtin_cpu_supports("avxvnni");
#else
  return false;
#endif
}

struct InstructionSet {
  bool (*is_supported)();
  bool (*has_vnni)();
  const KernelSet* kernels[kDtypeCount];
};

// The order must match LANES in vector.py.
const InstructionSet kInstructionSets[] = {
    {has_avx512_bf16, has_avx512_vnni, {kAvx512Kernels + kFloat32, &kAvx512Bf16Kernels, kAvx512Kernels + kFloat16}},
    {has_amx, has_avx512_vnni, {kAvx512Kernels + kFloat32, &kAmxKernels, kAvx512Kernels + kFloat16}},
    {has_avx512, has_avx512_vnni, {kAvx512Kernels + kFloat32, kAvx512Kernels + kBfloat16, kAvx512Kernels + kFloat16}},
    {has_avx2, has_avx_vnni, {kAvx2Kernels + kFloat32, kAvx2Kernels + kBfloat16, kAvx2Kernels + kFloat16}},
};

struct Target {
  long instruction_set, lanes, dtype, threads;

  const KernelSet& kernels() const { return *kInstructionSets[instruction_set].kernels[dtype]; }
  MoeKernels moe_kernels() const { return {kernels(), *kInstructionSets[instruction_set].kernels[kFloat32]}; }
};

template <class Work>
PyObject* run_without_gil(Work work) {
  PyThreadState* thread = PyEval_SaveThread();
  bool out_of_memory = false;
  try {
    work();
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(thread);
  return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

template <class Work>
PyObject* run_in_team(const Target& target, long common_bytes, Work work) {
  return run_without_gil([&] { Team::run(target.threads, common_bytes, work); });
}

#define TARGET_FORMAT "(llll)"
#define TARGET_FIELDS(t) &t.instruction_set, &t.lanes, &t.dtype, &t.threads
#define NORM_FORMAT "(llfl)"
#define NORM_FIELDS(norm) &norm.weight, &norm.bias, &norm.eps, &norm.centered
#define STORAGE_FORMAT "(lllllll)"
#define STORAGE_FIELDS(s) &s.kind, &s.columns, &s.group, &s.scale_dtype, &s.has_zeros, &s.vnni, &s.input_order
#define LINEAR_FORMAT "(lllllll" NORM_FORMAT STORAGE_FORMAT "ll)"
#define LINEAR_FIELDS(c) \
  &c.panels, &c.bias, &c.inputs, &c.outputs, &c.activation, &c.gated, &c.float_output, NORM_FIELDS(c.norm), \
      STORAGE_FIELDS(c.storage), &c.site, &c.first_output

#include "attention_bindings.h"
#include "layer_bindings.h"
#include "stack.h"

// Writes each panel's packed size to `sizes`. If `places` is not null, also packs each panel at its address there.
PyObject* pack(PyObject*, PyObject* args) {
  Target target;
  const char* plain;
  long count, words, *sizes;
  uint8_t* const* places;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT "lllll", TARGET_FIELDS(target), &plain, &count, &words, &places, &sizes))
    return nullptr;
  return run_in_team(target, 0, [&](Team& team) {
    const Part own = team.part(count);
    for (long i = own.first; i < own.last; ++i)
      sizes[i] = target.kernels().pack(plain + i * words * target.lanes * 8, words, places ? places[i] : nullptr);
  });
}

PyObject* weight_rows(PyObject*, PyObject* args) {
  Target target;
  LinearCall c;
  const long* outputs;
  char* rows;
  long count, row_bytes;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT LINEAR_FORMAT "llll", TARGET_FIELDS(target), LINEAR_FIELDS(c), &outputs,
                        &count, &rows, &row_bytes))
    return nullptr;
  return run_without_gil([&] {
    for (long i = 0; i < count; ++i) target.kernels().weight_row(c, outputs[i], rows + i * row_bytes);
  });
}

PyObject* sample(PyObject*, PyObject* args) {
  SampleCall c;
  Target target;
  long slot_count;
  if (!PyArg_ParseTuple(args, TARGET_FORMAT "lll(llll)llll", TARGET_FIELDS(target), &c.logits, &c.slots, &c.positions,
                        &c.settings, &c.last_tokens, &c.counts, &c.biases, &c.results, &c.rows, &c.vocabulary,
                        &slot_count))
    return nullptr;
  for (long row = 0; row < c.rows; ++row)
    if (c.slots[row] < 0 || c.slots[row] >= slot_count)
      return PyErr_Format(PyExc_IndexError, "slot %d is not among the sampler's %ld", c.slots[row], slot_count);
  constexpr long kLogitsWorthATeam = 1 << 15;
  if (c.rows == 1 || c.rows * c.vocabulary < kLogitsWorthATeam) target.threads = 1;
  return run_in_team(target, 0, [&](Team& team) { target.kernels().sample(c, team); });
}

// One end of a copy: the address of each layer, and the indices of the pages within a layer.
struct PageTable {
  char* const* layers;
  const long* blocks;
  int in_bytes;  // Whether `blocks` are offsets in bytes, as for blocks that each lie in one piece.
};

struct CopyCall {
  PageTable from, to;
  const long* page_bytes;
  long layer_count, block_count;
};

// Copies with non-temporal stores, so that the destination is not read first, and prefetches the `next` source.
__attribute__((target("avx"))) void copy_page(char* to, const char* from, long size, const char* next) {
  long done = 0;
  for (; (long)to % 32 == 0 && done + 64 <= size; done += 64) {
    _mm_prefetch(next + done, _MM_HINT_T1);
    for (long i = done; i < done + 64; i += 32)
      _mm256_stream_si256((__m256i*)(to + i), _mm256_loadu_si256((const __m256i*)(from + i)));
  }
  std::memcpy(to + done, from + done, size - done);
}

void copy_pages(const CopyCall& call) {
  for (long layer = 0; layer < call.layer_count; layer++) {
    const long size = call.page_bytes[layer];
    auto page = [&](const PageTable& table, long i) {
      return table.layers[layer] + (table.in_bytes ? 1 : size) * table.blocks[std::min(i, call.block_count - 1)];
    };
    for (long i = 0; i < call.block_count; i++)
      copy_page(page(call.to, i), page(call.from, i), size, page(call.from, i + 1));
  }
  _mm_sfence();
}

PyObject* copy(PyObject*, PyObject* args) {
  CopyCall c{};
  if (!PyArg_ParseTuple(args, "lllllllp", &c.from.layers, &c.from.blocks, &c.to.layers, &c.to.blocks, &c.page_bytes,
                        &c.layer_count, &c.block_count, &c.from.in_bytes))
    return nullptr;
  return run_without_gil([&] { copy_pages(c); });
}

// Returns a bit for each instruction set that passes the test on this processor.
template <bool (*InstructionSet::*Test)()>
PyObject* sets_where(PyObject*, PyObject*) {
  long bits = 0;
  for (size_t i = 0; i < std::size(kInstructionSets); ++i) bits |= (kInstructionSets[i].*Test)() << i;
  return PyLong_FromLong(bits);
}

PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, nullptr},
                         {"pack", pack, METH_VARARGS, nullptr},
                         {"weight_rows", weight_rows, METH_VARARGS, nullptr},
                         {"norm", norm, METH_VARARGS, nullptr},
                         {"expert", expert, METH_VARARGS, nullptr},
                         {"moe", moe, METH_VARARGS, nullptr},
                         {"stack", stack, METH_VARARGS, nullptr},
                         {"sample", sample, METH_VARARGS, nullptr},
                         {"copy", copy, METH_VARARGS, nullptr},
                         {"supported", sets_where<&InstructionSet::is_supported>, METH_NOARGS, nullptr},
                         {"with_vnni", sets_where<&InstructionSet::has_vnni>, METH_NOARGS, nullptr},
                         {}};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_vector", nullptr, 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__vector() {
  PyObject* created = PyModule_Create(&module);
  if (created && PyModule_AddFunctions(created, attention_methods) < 0) Py_CLEAR(created);
  return created;
}
