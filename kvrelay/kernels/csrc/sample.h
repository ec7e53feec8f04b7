// The batched sampler. kernels/sampling.py defines its semantics.
//
// Nothing is sorted. Top-k finds its lowest score by bisection. Top-p tests only the winner of a draw, and if that
// token is outside the nucleus, draws again among the higher scores with the same noise.
#pragma once
#include "rows.h"

template <class Word>
inline Word mix(Word x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// The hash of a token id at one position of one sequence.
struct NoiseHash {
  uint32_t offset, mask;

  NoiseHash(const SamplingSettings& settings, uint32_t position)
      : offset(mix(settings.key[0] + position)), mask(mix(settings.key[1] ^ position)) {}

  template <class Word>
  Word bits(Word token) const {
    return mix(mix(token + offset) ^ mask);
  }

  float noise(uint32_t token) const {
    return -std::log1p(-std::min(((float)bits(token) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f));
  }
};

// One row's scores and weights, in working memory that is padded with scores of -inf to whole blocks.
class ScoreRow {
 public:
  explicit ScoreRow(long vocabulary) : vocabulary_(vocabulary), size_(round_up(vocabulary, kBlock)) {
    static thread_local Scratch scratch;
    scores_ = scratch.take<float>(2 * size_);
    weights_ = scores_ + size_;
  }

  // Sets the scores to `score(first token, tokens left)`. Returns false if one is NaN or the highest is infinite.
  template <class Score>
  bool fill(Score score) {
    float* const scores = scores_;
    const long vocabulary = vocabulary_;
    Vec highest = splat(-INFINITY);
    Ints is_nan = {};
    for (long token = 0; token < size_; token += kLanes) {
      const long left = vocabulary - token;
      Vec x = score(token, left);
      if (left < kLanes) x = (Ints)kLaneIndex < (int32_t)left ? x : splat(-INFINITY);
      store(scores + token, x);
      highest = larger(highest, x);
      is_nan |= x != x;
    }
    highest_ = max_of_lanes(highest)[0];
    return !true_lanes(is_nan) && std::isfinite(highest_);
  }

  long vocabulary() const { return vocabulary_; }
  float highest() const { return highest_; }
  float score(long token) const { return scores_[token]; }

  long first_highest() const {
    for (long token = 0;; token += kLanes)
      if (const uint32_t lanes = true_lanes(load(scores_ + token) == highest_)) return token + __builtin_ctz(lanes);
  }

  // Returns the k-th highest score. Each pass moves one bound to an actual score, so ties and outliers cost few passes.
  float kth_highest(long k) const {
    constexpr float kLowestFinite = std::numeric_limits<float>::lowest();
    const Split finite = split_at(kLowestFinite);
    if (finite.count < k) return -INFINITY;
    float low = finite.lowest_above, high = highest_;
    while (low < high) {
      const Split split = split_at(std::clamp(low / 2 + high / 2, std::nextafter(low, high), high));
      if (split.count == k) return split.lowest_above;
      split.count > k ? low = split.lowest_above : high = split.highest_below;
    }
    return low;
  }

  // Computes the weights, and returns the total of those whose score is at least `floor`.
  float weigh(float temperature, float floor) {
    const float scale = std::min(kLog2E / temperature, std::numeric_limits<float>::max()), highest = highest_;
    return sum([=, scores = scores_, weights = weights_](long token) {
      const Vec score = load(scores + token), weight = exp2<float>((score - highest) * scale);
      store(weights + token, weight);
      return score >= floor ? weight : Vec{};
    });
  }

  // Returns the winner among the tokens that top-p keeps. `nucleus` is p times the weight that top-k kept.
  long draw_in_nucleus(const NoiseHash& hash, float floor, float min_p, float nucleus) const {
    if (nucleus <= 1) floor = highest_;  // The best token alone weighs 1.
    for (;;) {
      const long winner = draw(hash, floor, min_p);
      const float score = scores_[winner];
      if (score == highest_ || weight_above(score) < nucleus) return winner;
      floor = std::nextafter(score, highest_);
    }
  }

  // Returns the lowest score that top-p keeps, by bisection between `floor` and a score that it is known to keep.
  float lowest_in_nucleus(float floor, float kept, float nucleus) const {
    float low = split_at(std::max(floor, std::numeric_limits<float>::lowest())).lowest_above, high = kept;
    while (low < high) {
      const float pivot = std::clamp(low / 2 + high / 2, std::nextafter(low, high), high);
      const Split split = split_at(pivot);
      weight_above(split.highest_below) < nucleus ? high = split.highest_below : low = split.lowest_above;
    }
    return high;
  }

  // Sets a token's score to -inf unless its score and its weight are at least these.
  void keep_only(float floor, float min_p) {
    for (long token = 0; token < size_; token += kLanes) {
      const Vec score = load(scores_ + token);
      store(scores_ + token, (score >= floor) & (load(weights_ + token) >= min_p) ? score : splat(-INFINITY));
    }
  }

  // Returns the token with the highest weight / noise, of those with a score and a weight of at least these.
  long draw(const NoiseHash& hash, float floor, float min_p) const {
    long winner = 0;
    float best = 0;
    for (long block = 0; block < size_; block += kBlock) {
      Ints kept[kBlockVectors], any_kept = {};
      for (long i = 0, token = block; i < kBlockVectors; ++i, token += kLanes)
        any_kept |= kept[i] = (load(scores_ + token) >= floor) & (load(weights_ + token) >= min_p);
      if (!true_lanes(any_kept)) continue;
      // The noise is at least the uniform number that it comes from, so few tokens need the logarithm.
      uint64_t contenders = 0;
      for (long i = 0, token = block; i < kBlockVectors; ++i, token += kLanes) {
        const Vec uniform = __builtin_convertvector((Ints)(hash.bits(kLaneIndex + (uint32_t)token) >> 8), Vec);
        const Ints may_win = load(weights_ + token) > uniform * (best * 0x0.FFFp-24f);
        contenders |= (uint64_t)true_lanes(kept[i] & may_win) << i * kLanes;
      }
      for (; __builtin_expect(contenders != 0, 0); contenders &= contenders - 1) {
        const long token = block + __builtin_ctzll(contenders);
        const float ratio = weights_[token] / hash.noise(token);
        if (ratio > best) best = ratio, winner = token;
      }
    }
    return winner;
  }

  // Writes the `count` tokens with the highest scores in descending order. The lower id goes first in a tie.
  void top_tokens(long count, int32_t* tokens) const {
    const float lowest = kth_highest(count);
    long found = 0;
    auto collect = [&](auto is_wanted) {
      for (long token = 0; token < size_ && found < count; token += kLanes)
        for (uint32_t lanes = true_lanes(is_wanted(load(scores_ + token))); lanes && found < count; lanes &= lanes - 1)
          tokens[found++] = token + __builtin_ctz(lanes);
    };
    collect([lowest](Vec score) { return score > lowest; });
    collect([lowest](Vec score) { return score == lowest; });
    std::sort(tokens, tokens + found,
              [&](int32_t a, int32_t b) { return scores_[a] != scores_[b] ? scores_[a] > scores_[b] : a < b; });
  }

 private:
  static constexpr long kBlockVectors = 4, kBlock = kBlockVectors * kLanes;

  // `count` scores are at least the pivot. The other two fields are the nearest scores on either side of it.
  struct Split {
    long count;
    float lowest_above, highest_below;
  };

  Split split_at(float pivot) const {
    Ints counts = {};
    Vec above[2] = {splat(INFINITY), splat(INFINITY)}, below[2] = {splat(-INFINITY), splat(-INFINITY)};
    for (long token = 0; token < size_; token += 2 * kLanes)
      for (long i = 0; i < 2; ++i) {
        const Vec score = load(scores_ + token + i * kLanes);
        const Ints is_above = score >= pivot;
        counts -= is_above;
        // A lane of all ones is a NaN, and both functions return their second argument if the first is NaN.
        above[i] = smaller((Vec)((Ints)score | ~is_above), above[i]);
        below[i] = larger((Vec)((Ints)score | is_above), below[i]);
      }
    long count = 0;
    for (long lane = 0; lane < kLanes; ++lane) count += counts[lane];
    return {count, -max_of_lanes(-smaller(above[0], above[1]))[0], max_of_lanes(larger(below[0], below[1]))[0]};
  }

  float weight_above(float score) const {
    return sum([&](long token) { return load(scores_ + token) > score ? load(weights_ + token) : Vec{}; });
  }

  // Sums `term(first token)` over the row. Short runs are summed apart, so that a large total does not absorb them.
  template <class Term>
  float sum(Term term) const {
    constexpr long kRun = 32 * kBlock;
    Vec total = {};
    for (long run = 0; run < size_; run += kRun) {
      Vec sums[kBlockVectors] = {};
      for (long block = run, end = std::min(run + kRun, size_); block < end; block += kBlock)
#pragma GCC unroll 4
        for (long i = 0; i < kBlockVectors; ++i) sums[i] += term(block + i * kLanes);
      total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    return sum_of_lanes(total)[0];
  }

  const long vocabulary_, size_;
  float *scores_, *weights_;
  float highest_ = 0;
};

inline Vec penalize(const SamplingSettings& settings, Vec logit, Ints counts) {
  if (!true_lanes(counts > 0)) return logit;
  const Vec repeated = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
  const Vec in_answer = __builtin_convertvector(counts >> 1, Vec);
  const Vec score = counts > 0 ? repeated : logit;
  return in_answer > 0 ? score - (settings.presence_penalty + settings.frequency_penalty * in_answer) : score;
}

inline long choose_token(ScoreRow& row, const SamplingSettings& settings, uint32_t position) {
  if (!(settings.temperature > 0)) return row.first_highest();
  const NoiseHash hash(settings, position);
  const float floor = settings.top_k > 0 ? row.kth_highest(settings.top_k) : -INFINITY;
  const float total = row.weigh(settings.temperature, floor), min_p = std::min(settings.min_p, 1.f);
  if (!(settings.top_p < 1)) return row.draw(hash, floor, min_p);
  // Tokens this light add up to less than the weight that top-p drops, so they need no noise.
  const float negligible = std::min(1.f, (1 - settings.top_p) * total / (2 * row.vocabulary()));
  return row.draw_in_nucleus(hash, floor, std::max(min_p, negligible), settings.top_p * total);
}

// Leaves in `row` only the tokens that the draw of `winner` chose among.
inline void apply_filters(ScoreRow& row, const SamplingSettings& settings, long winner) {
  if (!(settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0)) return;
  float floor = settings.top_k > 0 ? row.kth_highest(settings.top_k) : -INFINITY;
  const float total = row.weigh(settings.temperature, floor);
  if (settings.top_p < 1) floor = row.lowest_in_nucleus(floor, row.score(winner), settings.top_p * total);
  row.keep_only(floor, std::min(settings.min_p, 1.f));
}

// Writes the logprobs of the softmax of `row` at this temperature.
inline void write_logprobs(ScoreRow& row, float temperature, long count, SampleResult& result) {
  const float log_total = std::log(row.weigh(temperature, -INFINITY));
  auto logprob = [&](long token) { return (row.score(token) - row.highest()) / temperature - log_total; };
  result.logprob = logprob(result.token);
  if (count > 0) row.top_tokens(count, result.top_tokens);
  for (long i = 0; i < count; ++i) result.top_logprobs[i] = logprob(result.top_tokens[i]);
}

inline void sample_row(const SampleCall& call, long index) {
  const long slot = call.slots[index], vocabulary = call.vocabulary;
  const SamplingSettings settings = call.settings[slot];
  const float *const logits = call.logits + index * vocabulary, *const biases = call.biases + slot * vocabulary;
  int32_t* const counts = call.counts + slot * vocabulary;
  auto logit = [=](long token, long left) { return load(logits + token, left); };
  auto score = [=](long token, long left) {
    Vec x = logit(token, left);
    if (settings.has_penalty) x = penalize(settings, x, (Ints)load((const float*)counts + token, left));
    return settings.has_bias ? x + load(biases + token, left) : x;
  };

  ScoreRow row(vocabulary);
  SampleResult& result = call.results[index] = {};
  const bool changes_logits = settings.has_penalty || settings.has_bias;
  result.is_valid = changes_logits ? row.fill(score) : row.fill(logit);
  if (result.is_valid) result.token = choose_token(row, settings, call.positions[index]);
  const long top_count = std::min({(long)settings.top_logprobs, kMaxTopLogprobs, vocabulary});
  if (result.is_valid && settings.logprobs_mode == kProcessedLogprobs) {
    const bool drew = settings.temperature > 0;
    if (drew) apply_filters(row, settings, result.token);
    write_logprobs(row, drew ? settings.temperature : 1, top_count, result);
  } else if (result.is_valid && settings.logprobs_mode == kRawLogprobs && (!changes_logits || row.fill(logit))) {
    write_logprobs(row, 1, top_count, result);
  }
  call.last_tokens[slot] = result.token;
  if (settings.has_penalty) counts[result.token] += 2;
}

inline void sample(const SampleCall& call, Team& team) {
  team.deal(call.rows, [&](long index) { sample_row(call, index); });
}
