// Arithmetic on vectors and rows, written over the primitives that each instruction set's file defines.
#pragma once

constexpr float kLog2E = 1.4426950408889634f;

// Partial vectors at the end of a row are rare. They are handled out of line, so that the loops stay small.
template <class T>
__attribute__((noinline, cold)) Vec load_end(const T* p, long count) {
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}

template <class T>
__attribute__((noinline, cold)) void store_end(T* p, Vec x, long count) {
  T whole[kLanes];
  store(whole, x);
  if (count > 0) std::memcpy(p, whole, count * sizeof(T));
}

// These touch at most `count` elements. Lanes beyond them load as zero.
template <class T>
inline Vec load(const T* p, long count) {
  return count >= kLanes ? load(p) : load_end(p, count);
}

template <class T>
inline void store(T* p, Vec x, long count) {
  count >= kLanes ? store(p, x) : store_end(p, x, count);
}

template <class From, class To>
inline void convert(const From* x, To* y, long count) {
  for (long i = 0; i < count; i += kLanes) store(y + i, load(x + i, count - i), count - i);
}

// These two leave their result in every lane.
inline Vec sum_of_lanes(Vec x) {
#pragma GCC unroll 4
  for (uint32_t step = kLanes / 2; step; step /= 2) x += __builtin_shuffle(x, kLaneIndex ^ step);
  return x;
}

inline Vec max_of_lanes(Vec x) {
#pragma GCC unroll 4
  for (uint32_t step = kLanes / 2; step; step /= 2) x = larger(x, __builtin_shuffle(x, kLaneIndex ^ step));
  return x;
}

// Returns 2^x to T's precision: exactly 1 at 0, and 0 below -127. It uses a Taylor series about the nearest integer.
template <class T>
inline Vec exp2(Vec x) {
  constexpr float kSeries[] = {1.f,           0.693147181f,   0.240226507f,   0.0555041087f,
                               0.00961812911f, 0.00133335581f, 0.000154035304f};
  constexpr int kDegree = sizeof(T) == 2 ? 4 : 6;
  x = larger(splat(-200), x);
  Vec whole = nearest(x), fraction = x - whole, y = splat(kSeries[kDegree]);
  for (int i = kDegree - 1; i >= 0; --i) y = fma(y, fraction, splat(kSeries[i]));
  return times_power_of_two(y, whole);
}

// Applies RMSNorm, or LayerNorm if `norm.centered`, to a row of `count` elements. A norm without a weight only copies.
template <class From>
class NormalizedRow {
 public:
  NormalizedRow(const Norm& norm, const From* x, long count) : norm_(norm), x_(x) {
    if (!norm.weight) return;
    Vec mean = {}, squares = {};
    if (norm.centered) {
      for (long i = 0; i < count; i += kLanes) mean += load(x + i, count - i);
      mean = sum_of_lanes(mean) / (float)count;
    }
    for (long i = 0; i < count; i += kLanes) {
      Vec deviation = kLaneIndex < (uint32_t)(count - i) ? load(x + i, count - i) - mean : Vec{};
      squares = fma(deviation, deviation, squares);
    }
    mean_ = mean[0];
    scale_ = 1 / std::sqrt(sum_of_lanes(squares)[0] / count + norm.eps);
  }

  // Writes `count` elements, starting with element `first`, to the start of `y`.
  template <class To>
  void write(long first, long count, To* y) const {
    const From* const x = x_ + first;
    if (!norm_.weight) return convert(x, y, count);
    const float *const weight = norm_.weight + first, *const bias = norm_.bias, mean = mean_, scale = scale_;
    for (long i = 0; i < count; i += kLanes) {
      Vec scaled = (load(x + i, count - i) - mean) * scale * load(weight + i, count - i);
      store(y + i, bias ? scaled + load(bias + first + i, count - i) : scaled, count - i);
    }
  }

 private:
  const Norm& norm_;
  const From* const x_;
  float mean_ = 0, scale_ = 1;
};
