// A linear layer whose weights are decoded to floats or bf16, and the entry points for every kind of layer.
#pragma once
#include "integer_linear.h"
#include "stored_product.h"

// Returns the operand words in a panel, which holds a whole number of reads.
template <class T, class Stored>
inline long words_of(const LinearCall& call) {
  return round_up(ceil_div(call.storage.columns, kPerWord<Operand<T>>), Stored::kWords);
}

// Returns the size of the normalized input, which a team's threads may share.
template <class T, class Product>
long input_bytes(const LinearCall& call) {
  const long chunks = ceil_div(call.storage.columns, kChunkWords * kPerWord<Operand<T>>);
  return (chunks * call.rows + Product::kRowMultiple - 1) * kRowWords * 4;
}

// One thread's view of a linear layer's call.
template <class T, class Product, class Stored>
class LinearLayer {
 public:
  explicit LinearLayer(const LinearCall& call)
      : call_(call),
        words_(words_of<T, Stored>(call)),
        chunk_words_(round_up(ceil_div(words_, ceil_div(words_, kChunkWords)), 16)),
        panels_(panel_count(call)) {}

  void run(Team& team) {
    if (!call_.rows) return;
    // With few rows, it is faster for every thread to normalize them all than to wait at a barrier.
    if (call_.rows <= std::min<long>(2 * kTileRows + kDecodingRows, kMemoryBoundRows)) {
      run_alone(team.part(panels_));
      return team.wait();
    }
    x_ = (X*)team.common();
    normalize(team.part(call_.rows));
    team.wait();
    if (call_.rows > kMemoryBoundRows) return deal_blocks(team);
    multiply(team.part(panels_));
    team.wait();
  }

  NO_INLINE void run_alone(Part panels) {
    static thread_local Scratch scratch;
    x_ = (X*)scratch.take<char>(input_bytes<T, Product>(call_));
    normalize({0, call_.rows});
    multiply(panels);
  }

 private:
  using X = Operand<T>;
  static constexpr long kBlockPanels = 8;

  NO_INLINE void normalize(Part rows) const {
    for (long row = rows.first; row < rows.last; ++row) {
      const float* const columns = gather_row<T>(call_, row, round_up(words_, chunk_words_) * kPerWord<X>);
      for (long word = 0; word < words_; word += chunk_words_)
        convert(columns + word * kPerWord<X>, chunk_at(word, row), chunk_words_ * kPerWord<X>);
    }
  }

  NO_INLINE void multiply(Part panels) const {
    if (call_.rows > Product::kStreamedRows)
      for (long first = panels.first; first < panels.last; first += kBlockPanels)
        multiply_block({0, call_.rows}, {first, std::min(first + kBlockPanels, panels.last)});
    else if constexpr (Product::kStreamedRows > 0)
      with_constant<Product::kStreamedRows>(call_.rows, [&](auto rows) { stream<rows>(panels); });
  }

  // Cuts `panels` into a contiguous run for each stream. A stream that has ended repeats the last panel.
  template <int Rows>
  void stream(Part panels) const {
    constexpr long kStreams = streams_for<Stored>(Rows);
    const long run = ceil_div(panels.last - panels.first, kStreams);
    for (long first = panels.first; first < panels.first + run; ++first) {
      Stored readers[kStreams];
      alignas(64) float sums[kStreams][Rows * kPanel];
      for (long i = 0; i < kStreams; ++i) readers[i] = reader_of(std::min(first + i * run, panels.last - 1));
      for (long word = 0; word < words_; word += chunk_words_)
        multiply_streams<Rows>(readers, chunk_at(word, 0), words_from(word), {sums[0], kPanel, word > 0});
      for (long i = 0; i < kStreams && first + i * run < panels.last; ++i)
        finish<T>(call_, {0, Rows}, first + i * run, sums[i]);
    }
  }

  void deal_blocks(Team& team) const {
    const long groups = ceil_div(call_.rows, kGroupRows);
    const long width = std::clamp(groups * panels_ / (kTasksPerThread * team.size()), 1L, kBlockPanels);
    const long blocks = ceil_div(panels_, width);
    team.deal(groups * blocks, [&](long task) {
      const long group = task / blocks, first = task % blocks * width;
      multiply_block(share_of(call_.rows, group, groups), {first, std::min(first + width, panels_)});
    });
  }

  // Goes along the reduction axis in chunks. A chunk of the rows stays in the L2 cache while each panel is applied.
  void multiply_block(Part rows, Part panels) const {
    static thread_local Scratch scratch;
    const long height = rows.last - rows.first, width = panels.last - panels.first;
    const long panel_sums = round_up(height, Product::kRowMultiple) * kPanel;
    float* const sums = scratch.take<float>(width * panel_sums);
    Stored readers[kBlockPanels];
    for (long word = 0; word < words_; word += chunk_words_) {
      const bool is_last = word + chunk_words_ >= words_;
      const char* const next_x = (const char*)chunk_at(is_last ? 0 : word + chunk_words_, rows.first);
      const long share = height * kRowWords * 4 / width;  // Each panel prefetches this much of the next chunk.
      for (long i = 0; i < width; ++i) {
        // A reader starts with its panel's header, so it is made only once that has been prefetched.
        if (word == 0) readers[i] = reader_of(panels.first + i);
        const bool new_panel_follows = i + 1 == width ? is_last : word == 0;
        const uint8_t* const next_weights =
            new_panel_follows ? panel_after(panels.first + i) : readers[(i + 1) % width].position();
        const Sums y{sums + i * panel_sums, kPanel, word > 0};
        product_.multiply_chunk(readers[i], height, chunk_at(word, rows.first), words_from(word), y, next_weights,
                                {next_x + i * share, share});
        if (is_last) finish<T>(call_, rows, panels.first + i, y.at);
      }
    }
  }

  const uint8_t* panel_after(long panel) const {
    if (panel + 1 < panels_) return call_.panels[panel + 1];
    return call_.next_panel ? call_.next_panel : call_.panels[panel];
  }
  X* chunk_at(long word, long row) const {
    return x_ + (word / chunk_words_ * call_.rows + row) * kRowWords * kPerWord<X>;
  }
  long words_from(long word) const { return std::min(chunk_words_, words_ - word); }
  Stored reader_of(long panel) const { return Stored(call_.panels[panel], call_.storage); }

  const LinearCall& call_;
  const long words_, chunk_words_, panels_;
  Product product_;
  X* x_ = nullptr;  // [chunk, row, kRowWords]
};

// Integer layers have no use for a bf16 dot product, so the sets that have one borrow them from the plain AVX-512 set.
template <class T, class Product>
void linear(const LinearCall& call, Team& team) {
  if (call.storage.kind == kUnquantized) return LinearLayer<T, Product, Reader<T>>(call).run(team);
  if (call.storage.kind == kFp8) return LinearLayer<T, Product, Fp8Reader<Operand<T>>>(call).run(team);
  if constexpr (kHasBf16Dot)
    kAvx512Kernels[kBfloat16].linear(call, team);
  else
    with_integer_layer<T>(call, [&](auto layer) { layer.run(team); });
}

template <class T, class Product>
void linear_panels(const LinearCall& call, Part panels) {
  if (call.storage.kind == kUnquantized) return LinearLayer<T, Product, Reader<T>>(call).run_alone(panels);
  if (call.storage.kind == kFp8) return LinearLayer<T, Product, Fp8Reader<Operand<T>>>(call).run_alone(panels);
  if constexpr (kHasBf16Dot)
    kAvx512Kernels[kBfloat16].linear_panels(call, panels);
  else
    with_integer_layer<T>(call, [&](auto layer) { layer.run_alone(panels); });
}

template <class T, class Product>
long common_bytes(const LinearCall& call) {
  if (call.storage.kind == kUnquantized || call.storage.kind == kFp8) return input_bytes<T, Product>(call);
  if constexpr (kHasBf16Dot)
    return kAvx512Kernels[kBfloat16].common_bytes(call);
  else
    return integer_input_bytes<T>(call);
}

// Stores an uncompressed panel in `linear`'s format, and returns its size. `to` is zeroed memory of that size, or null.
// The panel is bf16 for a bf16 model, and float for any other.
template <class T>
long pack(const void* panel, long words, uint8_t* to) {
  if constexpr (kIsBf16<T>) return squeeze_panel((const uint16_t*)panel, words / 2, to);
  return narrow_panel((const float*)panel, words, to);
}

// Copies the weights of one output of an ungated layer, in the type and with the padding that `pack` was given.
// Quantized weights come as a float for each column.
template <class T>
void weight_row(const LinearCall& call, long output, void* to) {
  if (call.storage.kind != kUnquantized) return dequantize_row(call, output, (float*)to);
  Reader<T> reader(call.panels[output / kPanel], call.storage);
  uint32_t* next = (uint32_t*)to;
  auto take = [&, column = output % kPanel](long, Vec first, Vec last) {
    *next++ = ((Bits)(column < kLanes ? first : last))[column % kLanes];
  };
  for (long word = 0; word < words_of<T, Reader<T>>(call); word += Reader<T>::kWords)
    if constexpr (kIsBf16<T>)
      reader.read_pairs(take);
    else
      reader.read(take);
}
