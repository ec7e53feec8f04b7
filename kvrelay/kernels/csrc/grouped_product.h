// Many small linear layers as one job for a team, with one barrier at its end.
//
// The layers' panels are laid end to end, and cut into tasks of equal cost. So a task may have several small layers,
// or a part of a large one. Its thread prepares the inputs that it needs, and waits for no other.
#pragma once

class GroupedProduct {
 public:
  explicit GroupedProduct(const KernelSet& kernels) : kernels_(kernels) {}

  // Every thread must add the same calls. A call has neither a residual nor float outputs.
  void add(const LinearCall& call) {
    const long groups = ceil_div(call.rows, kernels_.group_rows);
    const long panels = ceil_div(call.outputs, call.gated ? kernels_.lanes : 2 * kernels_.lanes);
    for (long group = 0; group < groups; ++group) {
      const LinearCall part = rows_of(call, share_of(call.rows, group, groups));
      const long panel_cost = (part.rows + kReadCostRows) * call.storage.columns * 2 * kernels_.lanes;
      if (!products_.empty()) products_.back().call.next_panel = part.panels[0];
      products_.push_back({part, cost_, panel_cost, panels});
      cost_ += panels * panel_cost;
    }
  }

  void run(Team& team) const {
    const long tasks = team.size() * std::clamp(cost_ / (team.size() * kMinTaskCost), 1L, kMaxTasksPerThread);
    team.deal(tasks, [&](long task) {
      const Part own = share_of(cost_, task, tasks);
      for (const Product& product : products_) {
        const Part panels{product.panels_before(own.first), product.panels_before(own.last)};
        if (panels.first < panels.last) kernels_.linear_panels(product.call, panels);
      }
    });
  }

 private:
  // Costs count multiplications. Reading a weight from memory takes as long as applying it to this many rows.
  static constexpr long kReadCostRows = 16;
  // A task starts with nothing prefetched, so it should read about a million weights.
  static constexpr long kMinTaskCost = kReadCostRows << 20, kMaxTasksPerThread = 4 * kTasksPerThread;

  struct Product {
    LinearCall call;
    long first_cost, panel_cost, panels;

    long panels_before(long cost) const {
      return cost <= first_cost ? 0 : std::min(panels, ceil_div(cost - first_cost, panel_cost));
    }
  };

  LinearCall rows_of(LinearCall call, Part rows) const {
    if (call.input_rows)
      call.input_rows += rows.first;
    else
      call.x = (const char*)call.x + rows.first * call.inputs * kernels_.item_bytes;
    call.y = (char*)call.y + rows.first * call.outputs * kernels_.item_bytes;
    call.rows = rows.last - rows.first;
    return call;
  }

  const KernelSet& kernels_;
  std::vector<Product> products_;
  long cost_ = 0;
};
