#include "noria/serve/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "noria/model/cpu/rows.h"

namespace noria::serve {
namespace {

constexpr float kLogprobFloor = -9999;

float logprob_of(float probability) { return std::max(kLogprobFloor, std::log(probability)); }

// Likeliest first, and among equals the lowest id.
Tokens likeliest(std::span<const float> probabilities, std::int64_t count) {
  Tokens order(probabilities.size());
  std::iota(order.begin(), order.end(), 0);
  const auto end = order.begin() + std::min(count, std::ssize(order));
  std::partial_sort(order.begin(), end, order.end(),
                    [&](Token a, Token b) { return std::pair(probabilities[a], b) > std::pair(probabilities[b], a); });
  order.erase(end, order.end());
  return order;
}

// min_p, then top_k, then top_p on what is left, as vLLM orders them.
void truncate(std::span<float> probabilities, const Sampling& sampling) {
  const double floor = sampling.min_p * std::ranges::max(probabilities);
  std::int64_t count = std::ranges::count_if(probabilities, [&](float p) { return p > 0 && p >= floor; });
  if (sampling.top_k > 0) count = std::min(count, sampling.top_k);
  std::vector<std::pair<Token, float>> kept;
  double candidates = 0;
  for (const Token token : likeliest(probabilities, count))
    candidates += kept.emplace_back(token, probabilities[token]).second;
  double mass = 0;
  std::size_t size = 0;
  while (size < kept.size() && mass < sampling.top_p * candidates) mass += kept[size++].second;
  std::ranges::fill(probabilities, 0.0F);
  for (const auto& [token, p] : std::span(kept).first(size)) probabilities[token] = static_cast<float>(p / mass);
}

// Skips whole runs by their vector sums. If rounding leaves a remainder, the last possible token takes it.
Token draw(std::span<const float> probabilities, double remaining) {
  constexpr std::int64_t kRun = 256;
  const std::int64_t size = std::ssize(probabilities);
  std::int64_t token = 0;
  for (; token + kRun < size; token += kRun) {
    const double mass = model::cpu::sum(kRun, &probabilities[token]);
    if (remaining < mass) break;
    remaining -= mass;
  }
  while (token + 1 < size && (remaining -= probabilities[token]) >= 0) ++token;
  while (probabilities[token] == 0) --token;
  return static_cast<Token>(token);
}

}  // namespace

double uniform(std::uint64_t seed, std::size_t position) {
  std::seed_seq mixer{static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>(seed >> 32),
                      static_cast<std::uint32_t>(position)};
  std::uint32_t words[4];
  mixer.generate(std::begin(words), std::end(words));
  return std::ldexp(static_cast<double>((std::uint64_t{words[0]} << 21) | (words[1] >> 11)), -53);
}

std::optional<Sampled> sample(std::span<float> logits, const Sampling& sampling, std::span<const Token> history,
                              std::span<const Token> banned) {
  if (!std::isfinite(model::cpu::sum(std::ssize(logits), logits.data()))) return std::nullopt;
  if (sampling.repetition_penalty != 1) {
    const auto penalty = static_cast<float>(sampling.repetition_penalty);
    for (const Token seen : std::set<Token>(history.begin(), history.end())) {
      logits[seen] = logits[seen] > 0 ? logits[seen] / penalty : logits[seen] * penalty;
    }
  }
  for (const Token token : banned) logits[token] = std::numeric_limits<float>::lowest();

  const bool greedy = sampling.is_greedy();
  const auto stats = model::cpu::softmax(std::ssize(logits),
                                         greedy ? 1.0F : static_cast<float>(1 / sampling.temperature), logits.data());
  if (!std::isfinite(stats.entropy)) return std::nullopt;
  const std::span<float> probabilities = logits;
  Sampled result;
  if (greedy) {
    result.token = static_cast<Token>(std::ranges::max_element(probabilities) - probabilities.begin());
  } else {
    if (sampling.truncates()) truncate(probabilities, sampling);
    result.token = draw(probabilities, uniform(sampling.seed, history.size()));
  }
  result.logprob = logprob_of(probabilities[result.token]);
  if (sampling.logprobs > 0) {
    for (const Token token : likeliest(probabilities, sampling.logprobs))
      result.top.emplace_back(token, logprob_of(probabilities[token]));
  }
  return result;
}

}  // namespace noria::serve
