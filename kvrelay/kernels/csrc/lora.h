// Computes the LoRA updates of a linear layer's rows. The layer's own product then adds them before its activation, so
// nothing here depends on the format of its weights.
//
// Each of an update's matrices is stored as one long unquantized panel, in the order in which it is read:
//
// - A has all the inputs for the first kLanes of its rank, then for the next kLanes, and so on. The panel's first
//   columns multiply the first half of the inputs and its last columns the rest, so a rank of kLanes wastes none.
// - B has the whole rank for the first kPanel outputs, then for the next kPanel, and so on.
//
// The rank and each half of the inputs are padded to a multiple of kReadColumns.
#pragma once
#include "stored_product.h"

constexpr long kReadColumns = 4;
constexpr long kAheadBytes = 4096;

// A row of updates has room for a whole panel past its end, which `finish` may read.
inline long update_stride(const LinearCall& call) { return round_up(call.weight_rows(), kPanel) + kPanel; }
inline long update_table_bytes(const LinearCall& call) { return round_up(call.rows * sizeof(void*), 64); }

template <class T>
long update_bytes(const LinearCall& call) {
  return update_table_bytes(call) + call.rows * update_stride(call) * sizeof(T);
}

// Applies one adapter to a few rows, on one thread.
template <class T>
class AdapterTile {
 public:
  static constexpr int kRows = std::min(kDecodingRows, 8);

  // `updates` is [call.rows, update_stride].
  AdapterTile(const LinearCall& call, const int32_t* rows, long count, T* updates)
      : call_(call), count_(count), input_stride_(round_up(call.inputs, 2 * kLanes) + 2 * kLanes) {
    static thread_local Scratch scratch;
    x_ = scratch.take<X>(count * input_stride_);
    for (long i = 0; i < count; ++i) {
      X* const x = x_ + i * input_stride_;
      NormalizedRow(call.norm, (const T*)call.x + rows[i] * call.inputs, call.inputs).write(0, call.inputs, x);
      std::fill(x + call.inputs, x + input_stride_, X{});
      y_[i] = updates + rows[i] * update_stride(call);
    }
  }

  // Computes one of `parts` shares of the outputs. The first share also clears the outputs that have no update.
  void apply(const LowRank* first, const LowRank* last, long part, long parts) const {
    long cleared = 0;
    for (const LowRank* update = first; update != last; ++update) {
      if (part == 0) clear({cleared, update->first_output});
      cleared = update->first_output + update->outputs;
      if ((update - first) % parts == part && cleared > call_.first_output)
        with_constant<kRows>(count_, [&](auto rows) { multiply<rows>(*update); });
    }
    if (part == 0) clear({cleared, call_.weight_rows()});
  }

 private:
  using X = Operand<T>;
  using Stored = Reader<T>;

  void clear(Part outputs) const {
    for (long i = 0; i < count_; ++i) std::fill(y_[i] + outputs.first, y_[i] + outputs.last, T{});
  }

  template <int Rows>
  NO_INLINE void multiply(const LowRank& update) const {
    static thread_local Scratch scratch;
    const long rank_stride = round_up(update.rank, kLanes), half = round_up(ceil_div(call_.inputs, 2), kReadColumns);
    X* const reduced = scratch.take<X>(Rows * rank_stride);
    Stored a(update.a, call_.storage);
    for (long first = 0; first < update.rank; first += kLanes) {
      Vec sums[Rows][2] = {};
      add_products(a, x_, input_stride_, half, half, sums);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) store(reduced + row * rank_stride + first, sums[row][0] + sums[row][1]);
    }
    Stored b(update.b, call_.storage);
    const long rank = round_up(update.rank, kReadColumns), end = update.first_output + update.outputs;
    for (long output = update.first_output; output < end; output += kPanel) {
      Vec sums[Rows][2] = {};
      add_products(b, reduced, rank_stride, 0, rank, sums);
#pragma GCC unroll 16
      for (int i = 0; i < 2 * Rows; ++i) {
        const long at = output + i % 2 * kLanes;
        store(y_[i / 2] + at, sums[i / 2][i % 2], end - at);
      }
    }
  }

  // Multiplies the reader's next `columns` by the rows of `x`. The last half of the panel reads `x` from `offset` on.
  template <int Rows>
  ALWAYS_INLINE static void add_products(Stored& reader, const X* x, long stride, long offset, long columns,
                                         Vec (&sums)[Rows][2]) {
    for (const X* const end = x + columns; x != end; x += Stored::kWords * kPerWord<X>) {
      for (long line = 0; line < Stored::kBytes; line += 64) prefetch(reader.position() + kAheadBytes + line);
      reader.read([&](long word, Vec first, Vec last) ALWAYS_INLINE {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const X* const factors = x + row * stride + word * kPerWord<X>;
          sums[row][0] = multiply_add(X{}, splat_word(factors), first, sums[row][0]);
          sums[row][1] = multiply_add(X{}, splat_word(factors + offset), last, sums[row][1]);
        }
      });
    }
  }

  const LinearCall& call_;
  const long count_, input_stride_;
  X* x_;
  T* y_[kRows];
};

template <class T>
const void* const* compute_updates(const LinearCall& call, Adapters adapters, void* memory, Team& team) {
  const T** const table = (const T**)memory;
  T* const updates = (T*)((char*)memory + update_table_bytes(call));
  auto tiles_of = [&](const AdapterRows& adapter) {
    const Part own = adapter.updates_at(call.site);
    return own.first < own.last ? ceil_div(adapter.row_count, AdapterTile<T>::kRows) : 0;
  };
  long tiles = 0;
  for (const AdapterRows& adapter : adapters) tiles += tiles_of(adapter);
  if (!tiles) return nullptr;

  if (team.is_first()) {
    std::fill_n(table, call.rows, nullptr);
    for (const AdapterRows& adapter : adapters)
      for (long i = 0; tiles_of(adapter) && i < adapter.row_count; ++i)
        table[adapter.rows[i]] = updates + adapter.rows[i] * update_stride(call) + call.first_output;
  }
  // With fewer tiles than threads, each of a fused layer's updates can have a thread of its own.
  constexpr long kMaxParts = 3;
  const long parts = std::min(ceil_div(team.size(), tiles), kMaxParts);
  team.deal(tiles * parts, [&](long task) {
    long tile = task / parts;
    const AdapterRows* adapter = adapters.begin();
    while (tile >= tiles_of(*adapter)) tile -= tiles_of(*adapter++);
    const Part rows = share_of(adapter->row_count, tile, tiles_of(*adapter)), own = adapter->updates_at(call.site);
    for (long line = 0; line < kAheadBytes; line += 64) prefetch(adapter->updates[own.first].a + line);
    AdapterTile<T>(call, adapter->rows + rows.first, rows.last - rows.first, updates)
        .apply(adapter->updates + own.first, adapter->updates + own.last, task % parts, parts);
  });
  return (const void* const*)table;
}
