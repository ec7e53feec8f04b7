// A tile of one head's keys and values, and the two products of attention with it.
//
// Many rows share a repacking of the tile as panels. A few rows, as in decode, read the pages in place. Both ways sum
// in the same order, so they give the same bits.
#pragma once
#include "fp8.h"
#include "groups.h"
#include "multiply.h"

constexpr long kMaxHeadDim = 576;  // DeepSeek's latent and RoPE key are this wide together.
constexpr long kTileRuns = kKeyTile / kLanes;

inline float cache_scale(const AttentionCall& call) { return call.fp8_cache ? kFp8Scale : 1; }

// Consecutive keys lie `stride` elements apart. A key's value starts `values_offset` elements after it.
struct TileLayout {
  long key_dim, value_dim, stride, values_offset;
};

// These head sizes have a KvTile of their own. They must match the cases in with_paged_tile.
constexpr bool is_tuned(long head_dim) { return head_dim == 64 || head_dim == 128 || head_dim == 256; }

// Returns how far apart the queries of a KvTile with this `Dim` lie. The padding keeps them in different cache sets.
constexpr long query_stride(long dim) { return is_tuned(dim) ? dim : kMaxHeadDim + 32; }

// Loads four words of each of kLanes rows, which lie `stride` apart, so that `words[i]` has the i-th of every row.
template <class Word>
ALWAYS_INLINE inline void load_transposed(const Word* rows, long stride, Vec (&words)[4]) {
  Vec runs[4];
#pragma GCC unroll 4
  for (long i = 0; i < 4; ++i) runs[i] = load_runs(rows + i * stride, 4 * stride);
  const Vec low_even = zip_words_low(runs[0], runs[2]), high_even = zip_words_high(runs[0], runs[2]);
  const Vec low_odd = zip_words_low(runs[1], runs[3]), high_odd = zip_words_high(runs[1], runs[3]);
  words[0] = zip_words_low(low_even, low_odd), words[1] = zip_words_high(low_even, low_odd);
  words[2] = zip_words_low(high_even, high_odd), words[3] = zip_words_high(high_even, high_odd);
}

// Converts the four FP8 values in each lane of `words` to floats, so that `values[i]` has the i-th of every lane.
ALWAYS_INLINE inline void widen_fp8_words(Vec words, Vec (&values)[4]) {
  constexpr uint32_t kRuns = kLanes / 4;
  // Word i of each 16-byte run gets that run's i-th values. The words then go where the zips will put them in order.
  const Bits by_index = look_up_bytes((Bits)words, 0x0c080400 + kLaneIndex % 4 * 0x01010101);
  const Bits zipped_place = kLaneIndex % 4 / 2 * (kLanes / 2) + kLaneIndex / 4 * 2 + kLaneIndex % 2;
  const Bits bytes = __builtin_shuffle(by_index, zipped_place % kRuns * 4 + zipped_place / kRuns);
  widen_fp8((Shorts)zip_bytes_low(Bits{}, bytes) >> 1, values[0], values[1]);
  widen_fp8((Shorts)zip_bytes_high(Bits{}, bytes) >> 1, values[2], values[3]);
}

// Makes a word of two bf16 from each lane of `even` and `odd`, which bf16 must hold exactly.
inline Vec pair_exact(Vec even, Vec odd) { return (Vec)((Bits)even >> 16 | (Bits)odd); }

// The pages hold `T`, and are multiplied as `X`. With FP8 pages, both products come out divided by kFp8Scale.
// `Dim` is every size of the layout, or 0 to read them at run time. A constant removes the loops' bounds checks.
template <class T, class X, long Dim>
class KvTile {
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;

 public:
  using Cached = T;

  explicit KvTile(const TileLayout& layout) : layout_(layout) {
    static thread_local Scratch scratch;
    key_panels_ = scratch.take<float>(kTileWords * width() + kKeyTile * words());
    value_panels_ = key_panels_ + kKeyTile * words();
  }

  // Moves to a new tile, to be used by `rows` rows. Only its `keys` are read, and they start with a run.
  // `keys_at(i)` returns the address of the tile's key i. It is also asked for the next half tile, which is prefetched.
  template <class KeysAt>
  ALWAYS_INLINE void seek(Part keys, long rows, KeysAt keys_at) {
    keys_ = keys;
    in_place_ = reads_in_place(rows);
#pragma GCC unroll 1  // Unrolling this file's outer loops would only lengthen the build.
    for (long run = 0; run < kTileRuns + kRunsAhead; ++run) runs_[run] = keys_at(std::max(keys.first, run * kLanes));
    if (!in_place_) repack();
  }

  // Returns how many of the rows that are `left` the next products take.
  long next_rows(long left) const {
    if (!in_place_) return next_tile_rows(left);
    return left == kWideRows ? left : std::min(left, kNarrowRows);
  }

  // Writes the products of `queries`, [rows, kQueryStride], with the tile's `keys` to `scores`, [rows, kKeyTile].
  // Slots past the sequence's end may hold anything, but they affect only scores that the mask replaces.
  NO_INLINE void score(long rows, const X* queries, Part keys, float* scores) const {
    if constexpr (Dim > 0)
      if (in_place_) return with_rows_in_place(rows, [&](auto n) { score_in_place<n>(queries, keys, scores); });
    Prefetcher nothing({scores, 0}, 1);
    for (long key = keys.first / kPanel * kPanel; key < keys.last; key += kPanel)
      multiply_tile<kQueryWords>(rows, queries, key_panels_ + key * words(), words(), {scores + key, kKeyTile, false},
                                 nothing);
  }

  // Adds the values of `keys` times `weights`, [rows, kKeyTile], to `outputs`, [rows, width()].
  NO_INLINE void add_values(long rows, const X* weights, Part keys, float* outputs) const {
    if constexpr (Dim > 0)
      if (in_place_) return with_rows_in_place(rows, [&](auto n) { add_values_in_place<n>(weights, keys, outputs); });
    Prefetcher nothing({outputs, 0}, 1);
    const float* const panels = value_panels_ + keys.first / kPerWord<X> * kPanel;
    for (long i = 0; i < width(); i += kPanel)
      multiply_tile<kTileWords>(rows, weights + keys.first, panels + i * kTileWords,
                                ceil_div(keys.last - keys.first, kPerWord<X>), {outputs + i, width(), true}, nothing);
  }

 private:
  // One pass over the pages in place takes at most kNarrowRows rows, or exactly kWideRows.
  static constexpr long kNarrowRows = 4, kWideRows = kTileRows >= 8 ? 8 : kNarrowRows;
  static constexpr long kRunsAhead = kTileRuns / 2;
  static constexpr long kQueryStride = query_stride(Dim);
  static constexpr long kTileWords = kKeyTile / kPerWord<X>, kQueryWords = kQueryStride / kPerWord<X>;
  // Keys are transposed four words at a time, and bf16 and FP8 keys are widened only afterwards.
  using KeyWord = std::conditional_t<kIsBf16<T> || kIsFp8, float, T>;
  static constexpr long kTransposed = 4 * sizeof(KeyWord) / sizeof(T);

  long key_dim() const { return Dim ? Dim : layout_.key_dim; }
  long value_dim() const { return Dim ? Dim : layout_.value_dim; }
  long stride() const { return Dim ? Dim : layout_.stride; }
  long words() const { return ceil_div(key_dim(), kPerWord<X>); }
  long width() const { return round_up(value_dim(), kPanel); }
  const T* values_of(long run) const { return runs_[run] + layout_.values_offset; }

  // Two passes are faster than repacking, except that they would widen FP8 twice.
  static bool reads_in_place(long rows) { return Dim && (rows <= (kIsFp8 ? 1 : 2) * kNarrowRows || rows == kWideRows); }

  template <class Use>
  ALWAYS_INLINE static void with_rows_in_place(long rows, Use use) {
    rows == kWideRows ? use(std::integral_constant<int, kWideRows>{}) : with_constant<kNarrowRows>(rows, use);
  }

  // Calls `take(word, that word of each key)` for kTransposed elements of kLanes keys, which lie `stride` apart.
  template <class Take>
  ALWAYS_INLINE static void read_keys(const T* keys, long stride, Take take) {
    Vec words[4];
    load_transposed((const KeyWord*)keys, stride * 4 / kTransposed, words);
#pragma GCC unroll 4
    for (long i = 0; i < 4; ++i)
      if constexpr (kIsFp8) {
        Vec wide[4];
        widen_fp8_words(words[i], wide);
#pragma GCC unroll 4
        for (long j = 0; j < 4; j += kPerWord<X>)
          take((4 * i + j) / kPerWord<X>, kIsBf16<X> ? pair_exact(wide[j], wide[j | 1]) : wide[j]);
      } else if constexpr (kIsBf16<T> && !kIsBf16<X>)
        take(2 * i, widen_even(words[i])), take(2 * i + 1, widen_odd(words[i]));
      else
        take(i, words[i]);
  }

  template <long Count>
  ALWAYS_INLINE static void prefetch_elements(const T* first) {
#pragma GCC unroll 8
    for (long i = 0; i < Count; i += 64 / sizeof(T)) prefetch(first + i);
  }

  NO_INLINE void repack() const {
    for (long token = keys_.first; token < keys_.last; token += kLanes) {
      repack_keys(token / kLanes, key_panels_ + token / kPanel * words() * kPanel + token % kPanel);
      repack_values(token / kLanes, value_panels_ + token / kPerWord<X> * kPanel);
    }
  }

  void repack_keys(long run, float* panel) const {
    const T* const keys = runs_[run];
    // `read_keys` needs keys that lie whole words apart. Otherwise they are copied first, as their ends always are.
    const long dim = key_dim(), stride = this->stride();
    const long whole = stride * sizeof(T) % sizeof(KeyWord) ? 0 : dim / kTransposed * kTransposed;
    for (long i = 0; i < whole; i += kTransposed) {
      prefetch_elements<kTransposed * kLanes>(runs_[run + kRunsAhead] + i * kLanes);
      read_keys(keys + i, stride, [&](long word, Vec x) { store(panel + (i / kPerWord<X> + word) * kPanel, x); });
    }
    for (long i = whole; i < dim; i += kTransposed) {
      T copies[kLanes][kTransposed] = {};
      const long count = std::min(kTransposed, dim - i);
      for (long key = 0; key < kLanes; ++key) std::copy_n(keys + key * stride + i, count, copies[key]);
      read_keys(copies[0], kTransposed, [&](long word, Vec x) {
        if (i / kPerWord<X> + word < words()) store(panel + (i / kPerWord<X> + word) * kPanel, x);
      });
    }
  }

  // Reads one word of kPanel columns of values. With bf16 operands it holds the next token's too, if that `exists`.
  ALWAYS_INLINE static void read_values(const T* values, long stride, bool exists, Vec& first, Vec& last) {
    if constexpr (kIsFp8) {
      load_fp8(values, first, last);
      if constexpr (kIsBf16<X>) {
        Vec next_first = {}, next_last = {};
        if (exists) load_fp8(values + stride, next_first, next_last);
        first = pair_exact(first, next_first), last = pair_exact(last, next_last);
      }
    } else if constexpr (kIsBf16<X>)
      pair_rows(values, exists ? values + stride : nullptr, first, last);
    else
      first = load(values), last = load(values + kLanes);
  }

  void repack_values(long run, float* panels) const {
    const long dim = value_dim(), stride = this->stride(), count = std::min(kLanes, keys_.last - run * kLanes);
    const T *const values = values_of(run), *const next = values_of(run + kRunsAhead);
    for (long token = 0; token < count; token += kPerWord<X>, panels += kPanel)
      for (long i = 0; i < dim; i += kPanel) {
        const T* const from = values + token * stride + i;
        const bool has_next = token + 1 < count;
        prefetch_elements<kPanel * kPerWord<X>>(next + token * stride + i * kPerWord<X>);
        Vec first, last;
        if (i + kPanel <= dim) {
          read_values(from, stride, has_next, first, last);
        } else {
          T ends[2][kPanel] = {};
          for (long row = 0; row < (has_next ? kPerWord<X> : 1); ++row)
            std::copy_n(from + row * stride, dim - i, ends[row]);
          read_values(ends[0], kPanel, has_next, first, last);
        }
        store(panels + i * kTileWords, first), store(panels + i * kTileWords + kLanes, last);
      }
  }

  template <int Rows>
  NO_INLINE void score_in_place(const X* queries, Part keys, float* scores) const {
    constexpr long kRuns = Rows == 1 ? 4 : Rows < 4 ? 2 : 1;  // Independent sums hide the latency of the arithmetic.
    const long last_run = (keys.last - 1) / kLanes;
    for (long first = keys.first / kLanes / kRuns * kRuns; first <= last_run; first += kRuns) {
      Vec sums[kRuns][Rows] = {};
#pragma GCC unroll 1
      for (long i = 0; i < Dim; i += kTransposed)
#pragma GCC unroll 4
        for (long run = 0; run < kRuns; ++run) {
          prefetch_elements<kTransposed * kLanes>(runs_[first + run + kRunsAhead] + i * kLanes);
          const X* query = queries + i;
          asm("" : "+r"(query) : "r"(run));  // Otherwise g++ keeps all the broadcasts for the next run, and spills.
          read_keys(runs_[std::min(first + run, last_run)] + i, Dim, [&](long word, Vec key_words) ALWAYS_INLINE {
#pragma GCC unroll 8
            for (long row = 0; row < Rows; ++row) {
              const Vec factor = splat_word(query + row * Dim + word * kPerWord<X>);
              sums[run][row] = multiply_add(X{}, factor, key_words, sums[run][row]);
            }
          });
        }
#pragma GCC unroll 8
      for (long i = 0; i < kRuns * Rows; ++i)
        store(scores + i % Rows * kKeyTile + (first + i / Rows) * kLanes, sums[i / Rows][i % Rows]);
    }
  }

  template <int Rows>
  NO_INLINE void add_values_in_place(const X* weights, Part keys, float* outputs) const {
    constexpr long kVectors = std::min(Dim / kLanes, Rows == 1 ? 8L : 4 * Rows < 2 * kTileRows ? 4L : 2L);
    constexpr long kColumns = kVectors * kLanes;  // The sums for this many columns fit in the registers.
#pragma GCC unroll 1
    for (long column = 0; column < Dim; column += kColumns) {
      Vec sums[Rows][kVectors];
#pragma GCC unroll 16
      for (long i = 0; i < Rows * kVectors; ++i)
        sums[i / kVectors][i % kVectors] = load(outputs + i / kVectors * Dim + column + i % kVectors * kLanes);
      for (long first = keys.first; first < keys.last; first += kLanes) {
        const T* const values = values_of(first / kLanes) + column;
        const T* const next = values_of(first / kLanes + kRunsAhead) + column * kLanes;
        const long end = std::min(kLanes, keys.last - first);
#pragma GCC unroll 1
        for (long key = 0; key < end; key += kPerWord<X>) {
          prefetch_elements<kColumns * kPerWord<X>>(next + key * kColumns);
#pragma GCC unroll 4
          for (long i = 0; i < kVectors; i += 2) {
            Vec left, right;
            read_values(values + key * Dim + i * kLanes, Dim, key + 1 < end, left, right);
#pragma GCC unroll 8
            for (long row = 0; row < Rows; ++row) {
              const Vec weight = splat_word(weights + row * kKeyTile + first + key);
              sums[row][i] = multiply_add(X{}, weight, left, sums[row][i]);
              sums[row][i + 1] = multiply_add(X{}, weight, right, sums[row][i + 1]);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (long i = 0; i < Rows * kVectors; ++i)
        store(outputs + i / kVectors * Dim + column + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
  }

  const TileLayout layout_;
  float *key_panels_, *value_panels_;
  Part keys_ = {};
  bool in_place_ = false;
  // A run is kLanes keys, and a page holds a whole number of runs. While a run is read, a later one is prefetched.
  const T* runs_[kTileRuns + kRunsAhead];
};

// Calls `use` with a tile of the right type for the call's pages.
template <class T, class Use>
void with_paged_tile(const AttentionCall& call, Use use) {
  const TileLayout layout{call.head_dim, call.head_dim, call.head_dim, call.block_tokens * call.head_dim};
  auto with_dim = [&](auto dim) {
    call.fp8_cache ? use(KvTile<Fp8, Operand<T>, dim>(layout)) : use(KvTile<T, Operand<T>, dim>(layout));
  };
  switch (call.head_dim) {
    case 64: return with_dim(std::integral_constant<long, 64>{});
    case 128: return with_dim(std::integral_constant<long, 128>{});
    case 256: return with_dim(std::integral_constant<long, 256>{});
    default: return with_dim(std::integral_constant<long, 0>{});
  }
}
