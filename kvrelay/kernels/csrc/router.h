// Picks a row's experts from its router logits. This is scalar code, so every instruction set gives the same choice.
#pragma once

struct Choice {
  int32_t expert;
  float weight;
};

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

class TopKRouter {
 public:
  explicit TopKRouter(const Router& router) : router_(router), scores_(router.experts) {}

  // Writes `active` different experts, even if some logits are NaN.
  void choose(const float* logits, Choice* choices) {
    compute_scores(logits);
    candidates_.clear();
    for (int32_t expert = 0; expert < router_.experts; ++expert)
      candidates_.push_back(ranked(scores_[expert] + (router_.choice_bias ? router_.choice_bias[expert] : 0), expert));
    if (router_.active_groups < router_.groups) drop_lowest_groups();
    sort_highest(candidates_.data(), candidates_.size(), router_.active);
    float sum = 0;
    for (long i = 0; i < router_.active; ++i) sum += scores_[candidates_[i].index];
    const float scale = router_.normalized ? router_.scale / (sum + 1e-20f) : router_.scale;
    for (long i = 0; i < router_.active; ++i)
      choices[i] = {candidates_[i].index, scores_[candidates_[i].index] * scale};
  }

 private:
  struct Ranked {
    float score;
    int32_t index;
  };

  // NaN ranks highest, as it does in torch.topk, so that it reaches the row's result.
  static Ranked ranked(float score, int32_t index) { return {std::isnan(score) ? INFINITY : score, index}; }

  // Moves the `highest` best of `count` items to the front, in order. The lower index wins a tie.
  static void sort_highest(Ranked* items, long count, long highest) {
    std::partial_sort(items, items + highest, items + count,
                      [](Ranked a, Ranked b) { return a.score != b.score ? a.score > b.score : a.index < b.index; });
  }

  void compute_scores(const float* logits) {
    const long experts = router_.experts;
    if (router_.sigmoid) return (void)std::transform(logits, logits + experts, scores_.begin(), sigmoid);
    const float largest = *std::max_element(logits, logits + experts);
    float sum = 0;
    for (long i = 0; i < experts; ++i) sum += scores_[i] = std::exp(logits[i] - largest);
    for (float& score : scores_) score /= sum;
  }

  void drop_lowest_groups() {
    const long size = router_.experts / router_.groups;
    groups_.clear();
    for (int32_t group = 0; group < router_.groups; ++group) {
      Ranked* const members = candidates_.data() + group * size;
      sort_highest(members, size, router_.scores_per_group);
      float sum = 0;
      for (long i = 0; i < router_.scores_per_group; ++i) sum += members[i].score;
      groups_.push_back(ranked(sum, group));
    }
    sort_highest(groups_.data(), groups_.size(), router_.active_groups);
    for (long i = router_.active_groups; i < router_.groups; ++i)
      for (long member = 0; member < size; ++member) candidates_[groups_[i].index * size + member].score = -INFINITY;
  }

  const Router& router_;
  std::vector<float> scores_;
  std::vector<Ranked> candidates_, groups_;
};
