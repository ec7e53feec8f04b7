// Divides one layer's attention to compacted prefixes into tasks of about equal cost, however unequal the heads are.
//
// A head's entries are cut into ranges at fixed places. Each range gets a softmax of its own, and these are merged from
// first to last. The bits are therefore the same whether one task merges them, or each range is a task.
#pragma once
#include "groups.h"

constexpr long kRangeEntries = 32;
constexpr long kRowsPerRead = 4;  // Reading a key from memory costs about as much as using it for this many rows.

// Some tokens that follow one prefix attend to the entries first..last-1 of one KV head.
struct PrefixPiece {
  const Prefix* prefix;
  const int32_t* batch_rows;
  long tokens, kv_head, first, last;
  long first_result;  // The piece has a result for each query head of each token, from this one on.
};

class PrefixPlan {
 public:
  std::vector<PrefixPiece> pieces;
  std::vector<long> task_starts;  // Task i has the pieces from task_starts[i] up to task_starts[i + 1].
  long results = 0;

  NO_INLINE PrefixPlan(const AttentionCall& call, long threads) : call_(call), sharing_(call.heads / call.kv_heads) {
    const Prefix* const end = call.prefixes + call.prefix_count;
    long row_ranges = 0, cost = 0;
    for (const Prefix* prefix = call.prefixes; prefix != end; ++prefix) {
      const long entries = first_entry(*prefix, call.kv_heads) - first_entry(*prefix, 0);
      row_ranges += prefix->row_count * ceil_div(entries, kRangeEntries);
      cost += cost_of(prefix->row_count, entries);
    }
    task_cost_ = threads == 1 ? std::numeric_limits<long>::max() : ceil_div(cost, kTasksPerThread * threads);
    // A group of tokens reads its prefix once. Groups are smaller only if threads would otherwise idle.
    const long tokens = std::max(1L, std::min(kQueryRows / sharing_, ceil_div(row_ranges, threads)));
    for (const Prefix* prefix = call.prefixes; prefix != end; ++prefix)
      for (long first = 0; first < prefix->row_count; first += tokens)
        add_group(*prefix, prefix->rows + first, std::min(tokens, prefix->row_count - first));
    head_starts_.push_back(pieces.size());
    task_starts.push_back(pieces.size());
  }

  // Calls `use(piece, the token's index in it)` for each piece of a KV head of a batch row that has a prefix, in order.
  template <class Use>
  void for_pieces(long batch_row, long kv_head, Use use) const {
    if (batch_row >= (long)places_.size() || !places_[batch_row].has_prefix) return;
    const Place& place = places_[batch_row];
    for (long i = head_starts_[place.first_head + kv_head]; i < head_starts_[place.first_head + kv_head + 1]; ++i)
      use(pieces[i], place.token);
  }

 private:
  struct Place {
    bool has_prefix;
    long first_head, token;  // These are its group's first index in `head_starts_`, and its own index in that group.
  };

  long first_entry(const Prefix& prefix, long kv_head) const {
    return prefix.first_entries[call_.layer * call_.kv_heads + kv_head];
  }

  long cost_of(long tokens, long entries) const { return (tokens * sharing_ + kRowsPerRead) * entries; }

  void add_group(const Prefix& prefix, const int32_t* batch_rows, long tokens) {
    places_.resize(std::max<long>(places_.size(), batch_rows[tokens - 1] + 1));
    for (long token = 0; token < tokens; ++token) places_[batch_rows[token]] = {true, (long)head_starts_.size(), token};
    for (long head = 0; head < call_.kv_heads; ++head) {
      head_starts_.push_back(pieces.size());
      const long first = first_entry(prefix, head), last = first_entry(prefix, head + 1);
      const long step = cost_of(tokens, last - first) > task_cost_ ? kRangeEntries : last - first;
      for (long at = first; at < last; at += step)
        add_piece({&prefix, batch_rows, tokens, head, at, std::min(at + step, last), results});
    }
  }

  // A task is a run of neighbouring pieces, so that a thread reads what it prefetched.
  void add_piece(const PrefixPiece& piece) {
    const long cost = cost_of(piece.tokens, piece.last - piece.first);
    if (pieces.empty() || open_cost_ + cost > task_cost_) {
      task_starts.push_back(pieces.size());
      open_cost_ = 0;
    }
    open_cost_ += cost;
    pieces.push_back(piece);
    results += piece.tokens * sharing_;
  }

  const AttentionCall& call_;
  const long sharing_;
  long task_cost_, open_cost_ = 0;
  std::vector<Place> places_;      // [batch row]
  std::vector<long> head_starts_;  // The first piece of each KV head of each group.
};
