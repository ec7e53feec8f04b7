// Divides MLA with weight absorption into tasks of about equal cost.
//
// A context is cut into ranges at fixed positions. Each range gets a softmax of its own, and these are merged from
// first to last. The bits are therefore the same whether one task merges them, or each range is a task.
#pragma once
#include "groups.h"

constexpr long kLatentRangeKeys = 4 * kKeyTile;

// This many rows and a repacked tile of DeepSeek's latents fit in the L2 cache together.
constexpr long kMostLatentRows = 128;
constexpr long kFewestLatentRows = 8;  // Fewer rows would spend most of their time on repacking.

// Some rows of a span that read its pages together. Row i of a span is head `i % heads` of its token `i / heads`.
struct LatentGroup {
  const Span* span;
  long first_token;  // The span's tokens start at this index among all of the plan's.
  Part rows;
  long keys;
  bool is_split;      // Whether each of its ranges is a task.
  long first_result;  // A split group has a result for each row of each range, from this one on.

  long row_count() const { return rows.last - rows.first; }
  long ranges() const { return ceil_div(keys, kLatentRangeKeys); }
};

struct LatentTask {
  long group;
  Part ranges;
};

class LatentPlan {
 public:
  std::vector<long> batch_rows;  // [token]
  std::vector<LatentGroup> groups;
  std::vector<LatentTask> tasks;
  long results = 0;

  NO_INLINE LatentPlan(const std::vector<const Span*>& spans, long heads, long threads) {
    long cost = 0;
    for (const Span* span : spans) cost += heads * (span->end - span->start) * span->end;
    task_cost_ = threads == 1 ? cost : ceil_div(cost, kTasksPerThread * threads);
    // All heads share one read of the pages, unless there are too few ranges to occupy the threads.
    const long most_rows = std::clamp(ceil_div(cost, kLatentRangeKeys * threads), kFewestLatentRows, kMostLatentRows);
    for (const Span* span : spans) {
      const long tokens = span->end - span->start, count = ceil_div(tokens * heads, most_rows);
      for (long i = 0; i < count; ++i) {
        const Part rows = share_of(tokens * heads, i, count);
        add_group({span, (long)batch_rows.size(), rows, span->start + ceil_div(rows.last, heads), false, results});
      }
      for (long token = 0; token < tokens; ++token) batch_rows.push_back(span->first_row + token);
    }
  }

 private:
  void add_group(LatentGroup group) {
    group.is_split = group.ranges() > 1 && group.row_count() * group.keys > task_cost_;
    const long step = group.is_split ? 1 : group.ranges();
    for (long range = 0; range < group.ranges(); range += step)
      tasks.push_back({(long)groups.size(), {range, range + step}});
    if (group.is_split) results += group.ranges() * group.row_count();
    groups.push_back(group);
  }

  long task_cost_;
};
