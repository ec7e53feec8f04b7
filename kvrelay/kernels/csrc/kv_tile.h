// A tile of one head's keys and values, and the two products of attention with it.
//
// Many rows share a repacking of the tile as panels. A few rows, as in decode, read the pages in place. Both ways sum
// in the same order, so they give the same bits.
#pragma once
#include "fp8.h"
#include "groups.h"
#include "multiply.h"

constexpr long kMaxHeadDim = 512;
constexpr long kTileRuns = kKeyTile / kLanes;

inline float cache_scale(const AttentionCall& call) { return call.fp8_cache ? kFp8Scale : 1; }

// Returns one head's key at `position`. Its value is block_tokens * head_dim elements further on.
template <class T>
inline T* key_at(const AttentionCall& call, const Span& span, long kv_head, long position) {
  long block = call.blocks[span.first_block + position / call.block_tokens];
  long slot = (block * call.kv_heads + kv_head) * 2 * call.block_tokens + position % call.block_tokens;
  return (T*)call.pages + slot * call.head_dim;
}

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
// `Dim` is the head size, or 0 to read it at run time. A constant size removes the bounds checks from the loops.
template <class T, class X, long Dim>
class KvTile {
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;

 public:
  static constexpr long kQueryStride = Dim ? Dim : kMaxHeadDim;

  // The products in place take this many rows at most.
  static constexpr long kInPlaceRows = Dim ? 4 : 0;

  explicit KvTile(const AttentionCall& call) : call_(call) {
    static thread_local Scratch scratch;
    key_panels_ = scratch.take<float>(2 * kKeyTile * width());
    value_panels_ = key_panels_ + kKeyTile * width();
  }

  long dim() const { return Dim ? Dim : call_.head_dim; }
  long width() const { return round_up(dim(), kPanel); }

  // Moves to the tile that starts at `first`, of a sequence whose keys end before `last`, to be used by `rows` rows.
  NO_INLINE void seek(const Span& span, long kv_head, long first, long last, long rows) {
    count_ = std::min(kKeyTile, last - first);
    in_place_ = rows <= kInPlaceRows;
    for (long run = 0; run * kLanes < count_; ++run) runs_[run] = key_at<T>(call_, span, kv_head, first + run * kLanes);
    // The keys to prefetch are half a tile further on, or past the end, the next head's first keys.
    const long end = round_up(last, kLanes), next_head = std::min(kv_head + 1, call_.kv_heads - 1);
    for (long run = 0, next = first + kKeyTile / 2; run < kTileRuns; ++run, next += kLanes)
      next_runs_[run] = key_at<T>(call_, span, next < end ? kv_head : next_head, next < end ? next : next % end);
    if (!in_place_) repack();
  }

  // Moves to `count` slots of a prefix's entries, from the slot `first` of all that it has, to be used by `rows` rows.
  NO_INLINE void seek(const Prefix& prefix, long first, long count, long rows) {
    count_ = count;
    in_place_ = rows <= kInPlaceRows;
    // The keys to prefetch are half a tile further on, which may be the next head's.
    const T* keys[kTileRuns + kTileRuns / 2];
    long entry = first / call_.block_tokens, slot = first % call_.block_tokens;
    for (const T*& run : keys) {
      const long page = prefix.pages[std::min(entry, prefix.entries - 1)];
      run = (const T*)prefix.pool + (page * 2 * call_.block_tokens + slot) * dim();
      if ((slot += kLanes) == call_.block_tokens) slot = 0, ++entry;
    }
    std::copy_n(keys, kTileRuns, runs_);
    std::copy_n(keys + kTileRuns / 2, kTileRuns, next_runs_);
    if (!in_place_) repack();
  }

  // Writes the products of `queries`, [rows, kQueryStride], with the first `count` keys to `scores`, [rows, kKeyTile].
  // Slots past the sequence's end may hold anything, but they affect only scores that the mask replaces.
  ALWAYS_INLINE void score(long rows, const X* queries, long count, float* scores) const {
    if constexpr (kInPlaceRows > 0)
      if (in_place_)
        return with_constant<kInPlaceRows>(rows, [&](auto n) { score_in_place<n>(queries, count, scores); });
    Prefetcher nothing({scores, 0}, 1);
    for (long key = 0; key < count; key += kPanel)
      multiply_tile<kQueryWords>(rows, queries, key_panels_ + key * words(), words(), {scores + key, kKeyTile, false},
                                 nothing);
  }

  // Adds the first `count` values times `weights`, [rows, kKeyTile], to `outputs`, [rows, width()].
  ALWAYS_INLINE void add_values(long rows, const X* weights, long count, float* outputs) const {
    if constexpr (kInPlaceRows > 0)
      if (in_place_)
        return with_constant<kInPlaceRows>(rows, [&](auto n) { add_values_in_place<n>(weights, count, outputs); });
    Prefetcher nothing({outputs, 0}, 1);
    for (long i = 0; i < width(); i += kPanel)
      multiply_tile<kTileWords>(rows, weights, value_panels_ + i * kTileWords, ceil_div(count, kPerWord<X>),
                    {outputs + i, width(), true}, nothing);
  }

 private:
  static constexpr long kTileWords = kKeyTile / kPerWord<X>, kQueryWords = kQueryStride / kPerWord<X>;
  // Keys are transposed four words at a time, and bf16 and FP8 keys are widened only afterwards.
  using KeyWord = std::conditional_t<kIsBf16<T> || kIsFp8, float, T>;
  static constexpr long kTransposed = 4 * sizeof(KeyWord) / sizeof(T);

  long words() const { return dim() / kPerWord<X>; }
  const T* values_of(const T* keys) const { return keys + call_.block_tokens * dim(); }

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

  void repack() const {
    for (long token = 0; token < count_; token += kLanes) {
      repack_keys(token / kLanes, key_panels_ + token / kPanel * words() * kPanel + token % kPanel);
      repack_values(token / kLanes, value_panels_ + token / kPerWord<X> * kPanel);
    }
  }

  void repack_keys(long run, float* panel) const {
    const T* const keys = runs_[run];
    // `read_keys` needs keys that lie whole words apart. Otherwise they are copied first, as their ends always are.
    const long dim = this->dim(), whole = dim * sizeof(T) % sizeof(KeyWord) ? 0 : dim / kTransposed * kTransposed;
    for (long i = 0; i < whole; i += kTransposed) {
      prefetch_elements<kTransposed * kLanes>(next_runs_[run] + i * kLanes);
      read_keys(keys + i, dim, [&](long word, Vec x) { store(panel + (i / kPerWord<X> + word) * kPanel, x); });
    }
    for (long i = whole; i < dim; i += kTransposed) {
      T copies[kLanes][kTransposed] = {};
      const long count = std::min(kTransposed, dim - i);
      for (long key = 0; key < kLanes; ++key) std::copy_n(keys + key * dim + i, count, copies[key]);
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
    const long dim = this->dim(), count = std::min(kLanes, count_ - run * kLanes);
    const T *const values = values_of(runs_[run]), *const next = values_of(next_runs_[run]);
    for (long token = 0; token < count; token += kPerWord<X>, panels += kPanel)
      for (long i = 0; i < dim; i += kPanel) {
        const T* const from = values + token * dim + i;
        const bool has_next = token + 1 < count;
        prefetch_elements<kPanel * kPerWord<X>>(next + token * dim + i * kPerWord<X>);
        Vec first, last;
        if (i + kPanel <= dim) {
          read_values(from, dim, has_next, first, last);
        } else {
          T ends[2][kPanel] = {};
          for (long row = 0; row < (has_next ? kPerWord<X> : 1); ++row)
            std::copy_n(from + row * dim, dim - i, ends[row]);
          read_values(ends[0], kPanel, has_next, first, last);
        }
        store(panels + i * kTileWords, first), store(panels + i * kTileWords + kLanes, last);
      }
  }

  template <int Rows>
  NO_INLINE void score_in_place(const X* queries, long count, float* scores) const {
    constexpr long kRuns = Rows == 1 ? 4 : Rows < 4 ? 2 : 1;  // Independent sums hide the latency of the arithmetic.
    const long last_run = (count - 1) / kLanes;
    for (long first = 0; first <= last_run; first += kRuns) {
      Vec sums[kRuns][Rows] = {};
      for (long i = 0; i < Dim; i += kTransposed)
#pragma GCC unroll 4
        for (long run = 0; run < kRuns; ++run) {
          prefetch_elements<kTransposed * kLanes>(next_runs_[first + run] + i * kLanes);
          const X* query = queries + i;
          asm("" : "+r"(query) : "r"(run));  // Otherwise g++ keeps all the broadcasts for the next run, and spills.
          read_keys(runs_[std::min(first + run, last_run)] + i, Dim, [&](long word, Vec keys) ALWAYS_INLINE {
#pragma GCC unroll 4
            for (long row = 0; row < Rows; ++row) {
              const Vec factor = splat_word(query + row * Dim + word * kPerWord<X>);
              sums[run][row] = multiply_add(X{}, factor, keys, sums[run][row]);
            }
          });
        }
#pragma GCC unroll 8
      for (long i = 0; i < kRuns * Rows; ++i)
        store(scores + i % Rows * kKeyTile + (first + i / Rows) * kLanes, sums[i / Rows][i % Rows]);
    }
  }

  template <int Rows>
  NO_INLINE void add_values_in_place(const X* weights, long count, float* outputs) const {
    constexpr long kVectors = std::min(Dim / kLanes, Rows == 1 ? 8L : 4 * Rows < 2 * kTileRows ? 4L : 2L);
    constexpr long kColumns = kVectors * kLanes;  // The sums for this many columns fit in the registers.
    for (long column = 0; column < Dim; column += kColumns) {
      Vec sums[Rows][kVectors];
#pragma GCC unroll 16
      for (long i = 0; i < Rows * kVectors; ++i)
        sums[i / kVectors][i % kVectors] = load(outputs + i / kVectors * Dim + column + i % kVectors * kLanes);
      for (long first = 0; first < count; first += kLanes) {
        const T* const values = values_of(runs_[first / kLanes]) + column;
        const T* const next = values_of(next_runs_[first / kLanes]) + column * kLanes;
        const long end = std::min(kLanes, count - first);
        for (long key = 0; key < end; key += kPerWord<X>) {
          prefetch_elements<kColumns * kPerWord<X>>(next + key * kColumns);
#pragma GCC unroll 4
          for (long i = 0; i < kVectors; i += 2) {
            Vec left, right;
            read_values(values + key * Dim + i * kLanes, Dim, key + 1 < end, left, right);
#pragma GCC unroll 4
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

  const AttentionCall& call_;
  float *key_panels_, *value_panels_;
  long count_ = 0;
  bool in_place_ = false;
  // A run is kLanes keys, and a page holds a whole number of runs. While a run is read, its next is prefetched.
  const T *runs_[kTileRuns], *next_runs_[kTileRuns];
};
