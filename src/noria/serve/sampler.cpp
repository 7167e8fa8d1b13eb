#include "noria/serve/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <set>

#include "noria/model/cpu/rows.h"

namespace noria::serve {
namespace {

constexpr float kLogprobFloor = -9999;

float logprob_of(float probability) { return std::max(kLogprobFloor, std::log(probability)); }

using Candidates = std::vector<std::pair<Token, float>>;

// Among equals the lowest id comes first.
constexpr auto kLikelier = [](const auto& a, const auto& b) {
  return std::pair(a.second, b.first) > std::pair(b.second, a.first);
};

// The `count` likeliest tokens that reach `least`, in no order. The bar rises as the scan goes on, so that most tokens
// cost one comparison.
Candidates likeliest(std::span<const float> probabilities, std::int64_t count, float least) {
  Candidates found;
  const auto keep_best = [&] {
    std::nth_element(found.begin(), found.begin() + (count - 1), found.end(), kLikelier);
    found.resize(count);
    least = std::nextafter(found.back().second, 2.0F);
  };
  for (Token token = 0; token < std::ssize(probabilities); ++token) {
    if (probabilities[token] < least) continue;
    found.emplace_back(token, probabilities[token]);
    if (std::ssize(found) / 2 >= count) keep_best();
  }
  if (std::ssize(found) > count) keep_best();
  return found;
}

double mass_of(std::span<const Candidates::value_type> candidates) {
  double mass = 0;
  for (const auto& [token, p] : candidates) mass += p;
  return mass;
}

// Keeps the fewest of the likeliest that have this share of the mass. It finds them by halving, with no sort.
void keep_nucleus(Candidates& candidates, double share) {
  double lacking = share * mass_of(candidates);
  // Those before `low` are in, and those from `high` on are out.
  auto low = candidates.begin(), high = candidates.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, kLikelier);
    if (const double mass = mass_of({low, middle}); mass < lacking) {
      lacking -= mass;
      low = middle;
    } else {
      high = middle;
    }
  }
  candidates.erase(high, candidates.end());
}

// min_p, then top_k, then top_p on what is left, as vLLM orders them. Returns the tokens that are left.
Tokens truncate(std::span<float> probabilities, const Sampling& sampling) {
  float least = std::numeric_limits<float>::min();
  if (sampling.min_p > 0) least = std::max(least, static_cast<float>(sampling.min_p * std::ranges::max(probabilities)));
  Candidates kept = likeliest(probabilities, sampling.top_k > 0 ? sampling.top_k : std::ssize(probabilities), least);
  if (sampling.top_p < 1) keep_nucleus(kept, sampling.top_p);
  const double mass = mass_of(kept);
  std::ranges::fill(probabilities, 0.0F);
  Tokens tokens;
  tokens.reserve(kept.size());
  for (const auto& [token, p] : kept) probabilities[tokens.emplace_back(token)] = static_cast<float>(p / mass);
  return tokens;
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
    Tokens candidates = sampling.truncates() ? truncate(probabilities, sampling) : Tokens();
    if (sampling.reports_candidates) result.candidates = std::move(candidates);
    std::ranges::sort(result.candidates);
    result.token = draw(probabilities, uniform(sampling.seed, history.size()));
  }
  result.logprob = logprob_of(probabilities[result.token]);
  if (sampling.logprobs > 0) {
    result.top = likeliest(probabilities, sampling.logprobs, 0);
    std::ranges::sort(result.top, kLikelier);
    for (auto& [token, value] : result.top) value = logprob_of(value);
  }
  return result;
}

std::optional<Sampled> score(std::span<float> logits, Token token, std::int64_t top) {
  if (!std::isfinite(model::cpu::sum(std::ssize(logits), logits.data()))) return std::nullopt;
  Sampled result{.token = token, .logprob = logits[token], .top = {}};
  result.rank = std::ranges::count_if(logits, [&](float logit) { return logit >= result.logprob; });
  const auto best = std::ranges::max_element(logits);
  result.logprob -= *best;
  model::cpu::softmax(std::ssize(logits), 1.0F, logits.data());
  // By way of the likeliest token, since a prompt's may be too unlikely for its probability to be a float.
  result.logprob += std::log(*best);
  if (top > 0) result.top = likeliest(logits, top, 0);
  std::ranges::sort(result.top, kLikelier);
  for (auto& [other, value] : result.top) value = logprob_of(value);
  return result;
}

}  // namespace noria::serve
