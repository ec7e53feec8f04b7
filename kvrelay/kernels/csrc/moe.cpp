// A mixture of experts (MoE): the norm, the router, a grouped product for up and one for down, and the weighted sum.
//
// The arithmetic on rows is that of a kernel set, so this file is compiled only once. A row's terms are added in the
// order of its choices, so its result does not depend on its batch.
#include "calls.h"

namespace {

#include "grouped_product.h"
#include "router.h"

// The offsets of a call's arrays in the team's common buffer. The router's product uses the bytes before them.
struct Layout {
  Layout(MoeKernels sets, const MoeCall& call) {
    LinearCall router = call.router.logits;
    router.rows = call.rows;
    const long item = sets.kernels.item_bytes, hidden = router.inputs;
    const long held = call.held.last - call.held.first, places = call.rows * std::min(call.router.active, held);
    const long shared_rows = call.shared ? call.rows : 0;
    reserve(sets.float_kernels.common_bytes(router));
    normalized = reserve(call.rows * hidden * item);
    widened = reserve(call.rows * hidden * sizeof(float));
    logits = reserve(call.rows * router.outputs * sizeof(float));
    choices = reserve(call.rows * call.router.active * sizeof(Choice));
    inner = reserve(held ? places * call.experts->up.outputs * item : 0);
    outputs = reserve(places * hidden * item);
    shared_inner = reserve(call.shared ? shared_rows * call.shared->up.outputs * item : 0);
    shared_outputs = reserve(shared_rows * hidden * item);
  }

  long reserve(long size) { return std::exchange(bytes, bytes + round_up(size, 64)); }

  long bytes = 0, normalized, widened, logits, choices, inner, outputs, shared_inner, shared_outputs;
};

// The choices of held experts, sorted by expert and then by row. A place is an index in that order.
struct SortedChoices {
  static constexpr int32_t kNotHeld = -1;

  SortedChoices(const Choice* choices, long row_count, long active, Part held)
      : first_places(held.last - held.first + 1), places(row_count * active, kNotHeld) {
    auto is_held = [&](long i) { return choices[i].expert >= held.first && choices[i].expert < held.last; };
    for (long i = 0; i < row_count * active; ++i)
      if (is_held(i)) ++first_places[choices[i].expert - held.first + 1];
    std::partial_sum(first_places.begin(), first_places.end(), first_places.begin());
    rows.resize(first_places.back());
    std::vector<int32_t> next_places = first_places;
    for (long row = 0; row < row_count; ++row)
      for (long i = row * active; i < (row + 1) * active; ++i)
        if (is_held(i)) rows[places[i] = next_places[choices[i].expert - held.first]++] = row;
  }

  std::vector<int32_t> first_places;  // [held experts + 1]
  std::vector<int32_t> places;        // [row, active]
  std::vector<int32_t> rows;          // [place]
};

// One thread's view of a call.
class MoeLayer {
 public:
  MoeLayer(MoeKernels sets, const MoeCall& call, Team& team)
      : kernels_(sets.kernels),
        float_kernels_(sets.float_kernels),
        call_(call),
        team_(team),
        layout_(sets, call),
        hidden_(call.router.logits.inputs) {}

  void run() const {
    route();
    // It is faster for every thread to sort all the choices than to wait at a barrier.
    const SortedChoices sorted(at<Choice>(layout_.choices), call_.rows, call_.router.active, call_.held);
    run_experts(sorted);
    sum_outputs(sorted);
  }

 private:
  void route() const {
    float *const widened = at<float>(layout_.widened), *const logits = at<float>(layout_.logits);
    kernels_.norm({call_.norm, hidden_, call_.x, nullptr, at(layout_.normalized), call_.rows, widened}, team_);
    const LinearCall product = bound(call_.router.logits, widened, logits, call_.rows);
    float_kernels_.linear(product, team_);
    TopKRouter router(call_.router);
    const Part own = team_.part(call_.rows);
    for (long row = own.first; row < own.last; ++row)
      router.choose(logits + row * product.outputs, at<Choice>(layout_.choices) + row * call_.router.active);
    team_.wait();
  }

  void run_experts(const SortedChoices& sorted) const {
    GroupedProduct up(kernels_), down(kernels_);
    auto add = [&](const Expert& expert, const int32_t* input_rows, long rows, void* inner, void* outputs) {
      LinearCall gathering = bound(expert.up, at(layout_.normalized), inner, rows);
      gathering.input_rows = input_rows;
      up.add(gathering);
      down.add(bound(expert.down, inner, outputs, rows));
    };
    if (call_.shared) add(*call_.shared, nullptr, call_.rows, at(layout_.shared_inner), at(layout_.shared_outputs));
    for (long i = 0; i < call_.held.last - call_.held.first; ++i) {
      const long first = sorted.first_places[i], rows = sorted.first_places[i + 1] - first;
      if (!rows) continue;
      add(call_.experts[i], &sorted.rows[first], rows, row_of(at(layout_.inner), first, call_.experts[i].up.outputs),
          row_of(at(layout_.outputs), first, hidden_));
    }
    up.run(team_);
    down.run(team_);
  }

  void sum_outputs(const SortedChoices& sorted) const {
    const Choice* const choices = at<Choice>(layout_.choices);
    const long active = call_.router.active;
    std::vector<WeightedRow> terms;
    const Part own = team_.part(call_.rows);
    for (long row = own.first; row < own.last; ++row) {
      terms.clear();
      if (call_.shared) terms.push_back({row_of(at(layout_.shared_outputs), row, hidden_), shared_weight(row)});
      for (long i = row * active; i < (row + 1) * active; ++i)
        if (sorted.places[i] != SortedChoices::kNotHeld)
          terms.push_back({row_of(at(layout_.outputs), sorted.places[i], hidden_), choices[i].weight});
      if (call_.residual) terms.push_back({row_of(call_.residual, row, hidden_), 1});
      kernels_.sum_rows(terms.data(), terms.size(), hidden_, row_of(call_.y, row, hidden_));
    }
    team_.wait();
  }

  float shared_weight(long row) const {
    const long experts = call_.router.experts, width = call_.router.logits.outputs;
    return width > experts ? sigmoid(at<float>(layout_.logits)[row * width + experts]) : 1;
  }

  static LinearCall bound(LinearCall layer, const void* x, void* y, long rows) {
    layer.x = x, layer.residual = nullptr, layer.y = y, layer.rows = rows;
    return layer;
  }

  template <class T = void>
  T* at(long offset) const {
    return (T*)((char*)team_.common() + offset);
  }
  void* row_of(const void* matrix, long row, long width) const {
    return (char*)matrix + row * width * kernels_.item_bytes;
  }

  const KernelSet &kernels_, &float_kernels_;
  const MoeCall& call_;
  Team& team_;
  const Layout layout_;
  const long hidden_;
};

}  // namespace

long moe_common_bytes(MoeKernels sets, const MoeCall& call) { return Layout(sets, call).bytes; }

void run_moe(MoeKernels sets, const MoeCall& call, Team& team) { MoeLayer(sets, call, team).run(); }
