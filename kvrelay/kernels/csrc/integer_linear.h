// A linear layer with int8, int4 or MXFP4 weights. Only its first and last steps are compiled for the model's dtype.
#pragma once
#include "fused_steps.h"
#include "integer_product.h"

// Divides a call's rows into tiles, and its reduction axis into blocks.
template <class Format>
struct IntegerPlan {
  using Input = typename Format::Input;

  IntegerPlan(const LinearCall& call, bool is_float32)
      : planes(is_float32 && sizeof(Input) == 1 ? 2 : 1),
        tiles(ceil_div(call.rows * planes, kIntegerRows)),
        blocking{GroupHeader(call.storage), round_up(call.storage.columns, kColumnMultiple), call.storage.group, 0} {
    constexpr long kMaxByteBlock = 64;  // More inputs than this lose too much when they share one int8 scale.
    long& block = blocking.block = sizeof(Input) * planes == 1 ? kMaxByteBlock : Format::kMaxBlock;
    block = std::min(block, Format::kMaxBlock);
    while (blocking.group < blocking.columns && blocking.group % block) block -= kColumnMultiple;
    if (blocking.group >= blocking.columns) blocking.group = round_up(blocking.columns, block);
    row_bytes = planes * (ceil_div(blocking.columns, block) * sizeof(BlockHeader) + blocking.columns * sizeof(Input));
  }

  // This is the number of integer rows for each row of input. It is 2 for 4-bit weights in a float32 model, where the
  // second holds the rounding errors of the first.
  long planes;
  long tiles, row_bytes;
  Blocking blocking;
};

// One thread's view of an integer layer's call.
template <class Format>
class IntegerLayer {
 public:
  template <class T>
  IntegerLayer(T, const LinearCall& call)
      : call_(call),
        plan_(call, std::is_same_v<T, float>),
        panels_(panel_count(call)),
        panel_bytes_(panels_ > 1 ? call.panels[1] - call.panels[0] : 0),
        gather_row_(gather_row<T>),
        finish_(finish<T>) {}

  NO_INLINE void run(Team& team) {
    if (!call_.rows) return;
    // With one tile, it is faster for every thread to round all the rows than to wait at a barrier.
    if (plan_.tiles == 1) {
      run_alone(team.part(panels_));
      return team.wait();
    }
    x_ = (char*)team.common();
    round_tiles(team.part(plan_.tiles));
    team.wait();
    if (call_.rows > kMemoryBoundRows) return deal_tasks(team);
    multiply({0, plan_.tiles}, team.part(panels_));
    team.wait();
  }

  NO_INLINE void run_alone(Part panels) {
    static thread_local Scratch scratch;
    x_ = scratch.take<char>(call_.rows * plan_.row_bytes);
    round_tiles({0, plan_.tiles});
    multiply({0, plan_.tiles}, panels);
  }

 private:
  using Input = typename Format::Input;
  static_assert(kIntegerRows % 2 == 0, "a tile must hold both planes of each of its rows");
  static constexpr long kCachedPanelBytes = 128 << 10, kTurnBytesPerRow = 16 * kPanel;

  NO_INLINE void round_tiles(Part tiles) const {
    for (long tile = tiles.first; tile < tiles.last; ++tile) round_tile(rows_of(tile));
  }

  void round_tile(Part rows) const {
    const long height = (rows.last - rows.first) * plan_.planes;
    const long columns = plan_.blocking.columns, block = plan_.blocking.block;
    float* x = nullptr;
    for (long place = 0; place < height; ++place) {
      if (place % plan_.planes == 0) x = gather_row_(call_, rows.first + place / plan_.planes, columns);
      BlockHeader* headers = (BlockHeader*)(x_ + rows.first * plan_.row_bytes);
      for (long column = 0; column < columns; column += block) {
        Input* const steps = (Input*)(headers + height);
        headers[place] = round_block<Format>(x + column, std::min(block, columns - column),
                                             steps + place * kStepColumns, height * kStepColumns);
        headers = (BlockHeader*)(steps + height * block);
      }
    }
  }

  // A task has one group of the tiles, so that a long prefill's inputs stay in the cache from panel to panel.
  void deal_tasks(Team& team) const {
    const long groups = ceil_div(call_.rows, kGroupRows);
    const long runs = std::min(panels_, ceil_div(2 * kTasksPerThread * team.size(), groups));
    team.deal(groups * runs, [&](long task) {
      multiply(share_of(plan_.tiles, task / runs, groups), share_of(panels_, task % runs, runs));
    });
  }

  // Cuts `panels` into contiguous streams, since one does not saturate a core's memory bandwidth.
  // Every tile is applied to one panel of each stream, while those stay in the L2 cache.
  NO_INLINE void multiply(Part tiles, Part panels) const {
    const long passes = tiles.last - tiles.first;
    const long cached_panels = std::clamp(kCachedPanelBytes / (panel_bytes_ + 1), 1L, kMaxStreams);
    const long run = ceil_div(panels.last - panels.first, passes == 1 ? kMaxStreams : cached_panels);
    // Short turns give the most bandwidth. With more rows, the cost of changing streams matters more.
    const long turn_steps = call_.rows * plan_.planes * kTurnBytesPerRow / Format::kStepBytes;
    Streams streams{{}, 0, turn_steps, kIntegerPrefetchBytes, ceil_div(kFullRate, passes)};
    for (long first = panels.first; first < panels.first + run; ++first) {
      streams.count = 0;
      for (long panel = first; panel < panels.last; panel += run) streams.panels[streams.count++] = call_.panels[panel];
      for (long pass = 0; pass < passes; ++pass) {
        // Several tiles each prefetch a share of the streams' next panels.
        if (passes > 1) streams.ahead_bytes = panel_bytes_ + panel_bytes_ * pass / passes;
        multiply_tile(streams, rows_of(tiles.first + pass), first, run);
      }
    }
  }

  // Stream i holds panel `first + i * run`.
  void multiply_tile(const Streams& streams, Part rows, long first, long run) const {
    const long height = rows.last - rows.first;
    alignas(64) float sums[kMaxStreams * kIntegerRows * kPanel];
    std::fill_n(sums, streams.count * height * plan_.planes * kPanel, 0.f);
    with_constant<kIntegerRows>(height * plan_.planes, [&](auto places) {
      multiply_integers<Format, places>(plan_.blocking, streams, x_ + rows.first * plan_.row_bytes, sums);
    });
    if (plan_.planes == 2) add_planes(sums, streams.count * height);
    for (long i = 0; i < streams.count; ++i) finish_(call_, rows, first + i * run, sums + i * height * kPanel);
  }

  // Turns [row, plane, kPanel] into [row, kPanel].
  static void add_planes(float* sums, long rows) {
    for (long row = 0; row < rows; ++row)
      for (long i = row * kPanel; i < (row + 1) * kPanel; i += kLanes)
        store(sums + i, load(sums + row * kPanel + i) + load(sums + (row + 1) * kPanel + i));
  }

  Part rows_of(long tile) const { return share_of(call_.rows, tile, plan_.tiles); }

  const LinearCall& call_;
  const IntegerPlan<Format> plan_;
  const long panels_, panel_bytes_;
  decltype(&gather_row<float>) const gather_row_;
  decltype(&finish<float>) const finish_;
  char* x_ = nullptr;  // The tiles lie one after another.
};

template <bool Vnni, class Use>
auto with_integer_kind(long kind, Use use) {
  if (kind == kInt8) return use(Int8Format<Vnni>{});
  return kind == kInt4 ? use(Int4Format<Vnni>{}) : use(Mxfp4Format<Vnni>{});
}

// Returns `use(format)` for the format of an integer layer.
template <class Use>
auto with_integer_format(const Storage& storage, Use use) {
  if constexpr (kBuildsVnni)
    if (storage.vnni) return with_integer_kind<true>(storage.kind, use);
  return with_integer_kind<false>(storage.kind, use);
}

template <class T, class Use>
void with_integer_layer(const LinearCall& call, Use use) {
  with_integer_format(call.storage, [&](auto format) { use(IntegerLayer<decltype(format)>(T{}, call)); });
}

template <class T>
long integer_input_bytes(const LinearCall& call) {
  return with_integer_format(call.storage, [&](auto format) {
    return call.rows * IntegerPlan<decltype(format)>(call, std::is_same_v<T, float>).row_bytes;
  });
}
