// Groups a batch's queries by the keys that they attend to, so that a shared prefix's KV cache is read once per group.
#pragma once
#include "rows.h"

constexpr long kKeyTile = 128;
constexpr long kQueryRows = 384;  // This many (token, head) pairs share the cost of repacking a tile.

// Calls `use(span, position)` for this thread's even share of the batch's tokens, and waits for the other threads.
template <class Use>
void share_tokens(const AttentionCall& call, Team& team, Use use) {
  const Span* const end = call.spans + call.span_count;
  const Part rows = team.part(end[-1].first_row + end[-1].end - end[-1].start);
  for (const Span* span = call.spans; span != end; ++span) {
    const long last_row = std::min<long>(rows.last, span->first_row + span->end - span->start);
    for (long row = std::max<long>(rows.first, span->first_row); row < last_row; ++row)
      use(*span, span->start + row - span->first_row);
  }
  team.wait();
}

// The queries at positions first..last-1 of one sequence.
struct Queries {
  const Span* span;
  long first, last;
};

// All members have the same pages for their first `shared` keys, which are a whole number of tiles.
struct QueryGroup {
  std::vector<Queries> members;
  long shared;
};

// Returns how many leading keys two decode sequences have in the same pages, rounded down to whole tiles.
inline long shared_keys(const AttentionCall& call, const Span& a, const Span& b) {
  const int32_t* blocks = call.blocks + a.first_block;
  const long most = std::min(a.start, b.start) / call.block_tokens;
  const long same = std::mismatch(blocks, blocks + most, call.blocks + b.first_block).first - blocks;
  return same * call.block_tokens / kKeyTile * kKeyTile;
}

// A windowed layer has no shared keys, so that it never looks at a block table behind the window.
NO_INLINE inline std::vector<QueryGroup> group_queries(const AttentionCall& call, long threads) {
  const long tokens = std::max(1L, kQueryRows * call.kv_heads / call.heads);
  std::vector<QueryGroup> groups;
  std::vector<const Span*> streams;
  for (const Span* span = call.spans; span != call.spans + call.span_count; ++span) {
    if (span->end - span->start == 1 && !call.window)
      streams.push_back(span);
    else  // Late positions cost the most, so they go first and the threads finish together.
      for (long last = span->end; last > span->start; last -= tokens)
        groups.push_back({{{span, std::max<long>(span->start, last - tokens), last}}, 0});
  }

  // Sorting by block table makes decode sequences with a common prefix adjacent.
  std::sort(streams.begin(), streams.end(), [&](const Span* a, const Span* b) {
    const int32_t *first = call.blocks + a->first_block, *second = call.blocks + b->first_block;
    return std::lexicographical_compare(first, first + a->start / call.block_tokens, second,
                                        second + b->start / call.block_tokens);
  });
  const long count = streams.size();
  const long most = std::min(tokens, ceil_div(count * call.kv_heads, 2 * threads));  // Leave no thread idle.
  auto with_next = [&](long i) { return i + 1 < count ? shared_keys(call, *streams[i], *streams[i + 1]) : 0; };
  for (long i = 0; i < count; ++i) {
    QueryGroup group{{{streams[i], streams[i]->start, streams[i]->end}}, 0};
    for (long size = 1; size < most; ++size, ++i) {
      // The next sequence joins the group if that saves reads, unless it shares far more with the sequence after it.
      const long shared = size > 1 ? std::min(group.shared, with_next(i)) : with_next(i);
      if (size * shared <= (size - 1) * group.shared || 2 * shared < with_next(i + 1)) break;
      group.members.push_back({streams[i + 1], streams[i + 1]->start, streams[i + 1]->end});
      group.shared = shared;
    }
    groups.push_back(std::move(group));
  }
  return groups;
}
