#include "ops/routing.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "ops/checks.h"

namespace kt {
namespace {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

void score(const Kernels& kernels, Scoring scoring, const float* logits, std::span<float> scores) {
  const int count = scores.size();
  if (scoring == Scoring::kSigmoid) return kernels.activate(logits, Function::kSigmoid, 1, 1, count, scores.data());
  if (scoring == Scoring::kSqrtSoftplus) {
    for (int index = 0; index < count; ++index) scores[index] = std::sqrt(softplus(logits[index]));
    return;
  }
  const float peak = std::reduce(logits, logits + count, logits[0], [](float a, float b) { return std::max(a, b); });
  for (int index = 0; index < count; ++index) scores[index] = logits[index] - peak;
  kernels.activate(scores.data(), Function::kExp, 1, 1, count, scores.data());
  const float total = std::reduce(scores.begin(), scores.end());
  for (float& value : scores) value /= total;
}

// Fills `best` with the indices of the highest ranks, from the highest down, in one pass. Ties go to the lower index.
void find_best(std::span<const float> ranks, std::span<int32_t> best) {
  const int wanted = best.size();
  float bar = 0;  // the lowest of the best, once there are enough
  for (int index = 0; index < int(ranks.size()); ++index) {
    if (index >= wanted && !(ranks[index] > bar)) continue;
    const int last = std::min(index, wanted - 1);
    int place = last;
    for (; place > 0 && ranks[best[place - 1]] < ranks[index]; --place) best[place] = best[place - 1];
    best[place] = index;
    bar = ranks[best[last]];
  }
}

int as_expert(float number, int experts) {
  require(number >= 0 && number < experts, "the hash routing table names an expert that the layer lacks");
  return number;
}

void exclude_weak_groups(const RoutingRule& rule, std::span<float> ranks) {
  thread_local std::vector<float> group_ranks;
  thread_local std::vector<int32_t> best;
  const size_t size = ranks.size() / rule.groups;
  group_ranks.clear();
  best.resize(rule.group_voters);
  for (int group = 0; group < rule.groups; ++group) {
    const std::span members = ranks.subspan(group * size, size);
    find_best(members, best);
    float sum = 0;
    for (int voter : best) sum += members[voter];
    group_ranks.push_back(std::max(kLowest, sum));
  }
  best.resize(rule.active_groups);
  find_best(group_ranks, best);
  for (int group = 0; group < rule.groups; ++group) {
    if (!std::ranges::count(best, group)) std::ranges::fill(ranks.subspan(group * size, size), kExcluded);
  }
}

}  // namespace

void route(Device& device, const RoutingRule& rule, Rows logits, std::optional<Rows> hashed, int tokens, Routing out) {
  for_each_row(device, tokens, [&](int token) {
    thread_local std::vector<float> scratch;
    scratch.resize(2 * logits.width);
    const std::span scores = std::span(scratch).first(logits.width), ranks = std::span(scratch).last(logits.width);
    score(device.kernels, rule.scoring, logits[token], scores);
    for (int expert = 0; expert < logits.width; ++expert) {
      ranks[expert] = std::max(kLowest, scores[expert] + (rule.bias.empty() ? 0 : rule.bias[expert]));  // never NaN
    }
    if (rule.active_groups < rule.groups) exclude_weak_groups(rule, ranks);

    const std::span weights(out.weights[token], out.weights.width);
    if (!hashed) find_best(ranks, {out.experts[token], weights.size()});
    for (size_t choice = 0; choice < weights.size(); ++choice) {
      if (hashed) out.experts[token][choice] = as_expert((*hashed)[token][choice], logits.width);
      weights[choice] = scores[out.experts[token][choice]];
    }
    const float total = rule.normalise ? std::accumulate(weights.begin(), weights.end(), 1e-20f) : 1.0f;
    for (float& weight : weights) weight = weight / total * rule.scale;
    for (size_t choice = 0; choice < weights.size() && !rule.expert_scales.empty(); ++choice) {
      weights[choice] *= rule.expert_scales[out.experts[token][choice]];
    }
  });
}

}  // namespace kt
