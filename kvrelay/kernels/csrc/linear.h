// A linear layer, fused with the norm before it and the bias, activation, gate and residual after it.
#pragma once
#include "stored_product.h"

template <class T>
inline Vec times_sigmoid(Vec x, Vec of) {
  return x / (1 + exp2<T>(of * -kLog2E));
}

// GELU uses Abramowitz and Stegun's formula 7.1.26 for the error function, which is accurate to 1.5e-7.
template <class T>
inline Vec gelu(Vec x) {
  Vec z = larger(x, -x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  Vec tail = 0.5f * series * exp2<T>(z * z * -kLog2E);
  return x * (x < 0 ? tail : 1 - tail);
}

template <class T>
inline Vec activate(long activation, Vec x) {
  switch (activation) {
    case kSilu: return times_sigmoid<T>(x, x);
    case kGelu: return gelu<T>(x);
    case kGeluTanh: return times_sigmoid<T>(x, 1.595769122f * (x + 0.044715f * x * x * x));
    case kRelu: return larger(Vec{}, x);
    default: return x;
  }
}

template <class T>
inline void write_output(const LinearCall& call, long row, long column, Vec y) {
  long at = row * call.outputs + column, count = call.outputs - column;
  if (call.residual) y += load((const T*)call.residual + at, count);
  call.float_output ? store((float*)call.y + at, y, count) : store((T*)call.y + at, y, count);
}

// Turns the sums of `rows` over one panel into outputs. A gated panel holds gates, then the values that they gate.
template <class T>
NO_INLINE void finish(const LinearCall call, Part rows, long panel, const float* sums) {
  for (long row = rows.first; row < rows.last; ++row, sums += kPanel) {
    Vec first = load(sums), second = load(sums + kLanes);
    if (call.bias) {
      first += load(call.bias + panel * kPanel);
      second += load(call.bias + panel * kPanel + kLanes);
    }
    first = activate<T>(call.activation, first);
    if (call.gated) {
      write_output<T>(call, row, panel * kLanes, first * second);
    } else {
      write_output<T>(call, row, panel * kPanel, first);
      write_output<T>(call, row, panel * kPanel + kLanes, activate<T>(call.activation, second));
    }
  }
}

// Returns the operand words in a panel, which holds a whole number of reads.
template <class T>
inline long words_of(const LinearCall& call) {
  return round_up(ceil_div(call.inputs, kPerWord<Operand<T>>), Reader<T>::kWords);
}

// Returns the size of the normalized input, which a team's threads may share.
template <class T, class Product>
long input_bytes(const LinearCall& call) {
  return (ceil_div(words_of<T>(call), kChunkWords) * call.rows + Product::kRowMultiple - 1) * kRowWords * 4;
}

// One thread's view of a linear layer's call.
template <class T, class Product>
class LinearLayer {
 public:
  LinearLayer(const LinearCall& call, Team& team)
      : call_(call),
        team_(team),
        words_(words_of<T>(call)),
        chunk_words_(round_up(ceil_div(words_, ceil_div(words_, kChunkWords)), 16)),
        panels_(ceil_div(call.outputs, call.gated ? kLanes : kPanel)) {}

  void run() {
    if (!call_.rows) return;
    normalize_rows();
    if (call_.rows > kMemoryBoundRows) return deal_blocks();
    const Part own = team_.part(panels_);  // One contiguous run lets each thread prefetch all that it will read.
    if (call_.rows > Product::kStreamedRows)
      for (long first = own.first; first < own.last; first += kBlockPanels)
        multiply_block({0, call_.rows}, {first, std::min(first + kBlockPanels, own.last)});
    else if constexpr (Product::kStreamedRows > 0)
      with_constant<Product::kStreamedRows>(call_.rows, [&](auto rows) { stream<rows>(own); });
    team_.wait();
  }

 private:
  using X = Operand<T>;
  static constexpr long kMemoryBoundRows = 32, kBlockPanels = 8;

  void normalize_rows() {
    static thread_local Scratch scratch;
    // With few rows, it is faster for every thread to normalize them all than to wait at a barrier.
    const bool apart = call_.rows <= 2 * kTileRows + kDecodingRows;
    x_ = (X*)(apart ? scratch.take<char>(input_bytes<T, Product>(call_)) : team_.common());
    const Part own = apart ? Part{0, call_.rows} : team_.part(call_.rows);
    for (long row = own.first; row < own.last; ++row) {
      const NormalizedRow normalized(call_.norm, (const T*)call_.x + row * call_.inputs, call_.inputs);
      for (long word = 0; word < words_; word += chunk_words_) {
        const long first = word * kPerWord<X>, padded = chunk_words_ * kPerWord<X>;
        const long count = std::min(padded, call_.inputs - first);
        X* const to = chunk_at(word, row);
        normalized.write(first, count, to);
        std::fill(to + count, to + padded, X{});
      }
    }
    if (!apart) team_.wait();
  }

  // Cuts `panels` into a contiguous run for each stream. A stream that has ended repeats the last panel.
  template <int Rows>
  void stream(Part panels) const {
    constexpr long kStreams = streams_for(Rows);
    const long run = ceil_div(panels.last - panels.first, kStreams);
    for (long first = panels.first; first < panels.first + run; ++first) {
      Reader<T> readers[kStreams];
      alignas(64) float sums[kStreams][Rows * kPanel];
      for (long i = 0; i < kStreams; ++i) readers[i] = reader_of(std::min(first + i * run, panels.last - 1));
      for (long word = 0; word < words_; word += chunk_words_)
        multiply_streams<Rows>(readers, chunk_at(word, 0), words_from(word), {sums[0], kPanel, word > 0});
      for (long i = 0; i < kStreams && first + i * run < panels.last; ++i)
        finish<T>(call_, {0, Rows}, first + i * run, sums[i]);
    }
  }

  void deal_blocks() const {
    const long groups = ceil_div(call_.rows, kGroupRows);
    const long width = std::clamp(groups * panels_ / (kTasksPerThread * team_.size()), 1L, kBlockPanels);
    const long blocks = ceil_div(panels_, width);
    team_.deal(groups * blocks, [&](long task) {
      const long group = task / blocks, first = task % blocks * width;
      multiply_block({call_.rows * group / groups, call_.rows * (group + 1) / groups},
                     {first, std::min(first + width, panels_)});
    });
  }

  // Goes along the reduction axis in chunks. A chunk of the rows stays in the L2 cache while each panel is applied.
  void multiply_block(Part rows, Part panels) const {
    static thread_local Scratch scratch;
    const long height = rows.last - rows.first, width = panels.last - panels.first;
    const long panel_sums = round_up(height, Product::kRowMultiple) * kPanel;
    float* const sums = scratch.take<float>(width * panel_sums);
    const uint8_t* const next_block = call_.panels[std::min(panels.last, panels_ - 1)];
    Reader<T> readers[kBlockPanels];
    for (long i = 0; i < width; ++i) readers[i] = reader_of(panels.first + i);
    for (long word = 0; word < words_; word += chunk_words_) {
      const bool is_last = word + chunk_words_ >= words_;
      const char* const next_x = (const char*)chunk_at(is_last ? 0 : word + chunk_words_, rows.first);
      const long share = height * kRowWords * 4 / width;  // Each panel prefetches this much of the next chunk.
      for (long i = 0; i < width; ++i) {
        const bool ends_block = is_last && i + 1 == width;
        const uint8_t* const next_weights = ends_block ? next_block : readers[(i + 1) % width].position();
        const Sums y{sums + i * panel_sums, kPanel, word > 0};
        product_.multiply_chunk(readers[i], height, chunk_at(word, rows.first), words_from(word), y, next_weights,
                                {next_x + i * share, share});
        if (is_last) finish<T>(call_, rows, panels.first + i, y.at);
      }
    }
  }

  X* chunk_at(long word, long row) const {
    return x_ + (word / chunk_words_ * call_.rows + row) * kRowWords * kPerWord<X>;
  }
  long words_from(long word) const { return std::min(chunk_words_, words_ - word); }
  Reader<T> reader_of(long panel) const { return Reader<T>(call_.panels[panel]); }

  const LinearCall& call_;
  Team& team_;
  const long words_, chunk_words_, panels_;
  Product product_;
  X* x_ = nullptr;  // [chunk, row, kRowWords]
};

template <class T, class Product>
void linear(const LinearCall& call, Team& team) {
  LinearLayer<T, Product>(call, team).run();
}

// Stores an uncompressed panel in `linear`'s format, and returns its size. `to` is zeroed memory of that size, or null.
// The panel is bf16 for a bf16 model, and float for any other.
template <class T>
long pack(const void* panel, long words, uint8_t* to) {
  if constexpr (kIsBf16<T>) return squeeze_panel((const uint16_t*)panel, words / 2, to);
  return narrow_panel((const float*)panel, words, to);
}

// Copies the weights of one output of an ungated layer, in the type and with the padding that `pack` was given.
template <class T>
void weight_row(const LinearCall& call, long output, void* to) {
  Reader<T> reader(call.panels[output / kPanel]);
  uint32_t* next = (uint32_t*)to;
  auto take = [&, column = output % kPanel](long, Vec first, Vec last) {
    *next++ = ((Bits)(column < kLanes ? first : last))[column % kLanes];
  };
  for (long word = 0; word < words_of<T>(call); word += Reader<T>::kWords)
    if constexpr (kIsBf16<T>)
      reader.read_pairs(take);
    else
      reader.read(take);
}
