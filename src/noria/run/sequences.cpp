#include "noria/run/sequences.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "noria/base/error.h"

namespace noria::run {
namespace {

RouteRun run_of(std::size_t first, const std::vector<std::int16_t>& experts, std::int64_t width) {
  const auto place = static_cast<std::int64_t>(first);
  return {place, place + (width == 0 ? 0 : std::ssize(experts) / width), experts};
}

// A branch has the routes that were dropped at its end, and before those, the next branch's.
void pass_routes_back(std::vector<Sequence>& branches) {
  std::vector<RouteRun> runs;
  for (Sequence& branch : std::views::reverse(branches)) {
    const RouteRun own = branch.routes.front();
    for (RouteRun& run : runs) run.end = std::min(run.end, own.first);
    runs.push_back(own);
    std::erase_if(runs, [](const RouteRun& run) { return run.end <= run.first; });
    branch.routes = runs;
  }
}

// Each sampled token is predicted in exactly one of them.
std::vector<Sequence> branches_of(const Tokens& prompt, const rollout::Sample& sample) {
  std::vector<Sequence> branches;
  Sequence sequence{prompt, {}, &sample};
  Tokens& inputs = sequence.inputs;
  auto insertion = sample.insertions.begin();
  for (std::size_t i = 0; i < sample.tokens.size(); ++i) {
    for (; insertion != sample.insertions.end() && insertion->before == i; ++insertion) {
      if (insertion->dropped > inputs.size()) throw BadInput("a sample's branch starts before its first token");
      if (insertion->dropped > 0 && !sequence.predictors.empty()) {
        branches.push_back(
            {inputs,
             std::exchange(sequence.predictors, {}),
             &sample,
             std::exchange(sequence.first, i),
             {run_of(inputs.size() - insertion->dropped, insertion->dropped_routes, sample.routes.width)}});
      }
      inputs.resize(inputs.size() - insertion->dropped);
      inputs.insert(inputs.end(), insertion->tokens.begin(), insertion->tokens.end());
    }
    if (inputs.empty()) break;
    sequence.predictors.push_back(inputs.size() - 1);
    inputs.push_back(sample.tokens[i]);
  }
  if (sequence.predictors.empty() || sample.logprobs.size() != sample.tokens.size()) {
    throw BadInput("a sample needs a prompt, a completion, and one logprob for each completion token");
  }
  if (insertion != sample.insertions.end()) throw BadInput("a sample's insertions are out of order or past its end");
  sequence.routes = {run_of(0, sample.routes.experts, sample.routes.width)};
  branches.push_back(std::move(sequence));
  pass_routes_back(branches);
  for (Sequence& branch : branches) branch.inputs.pop_back();
  return branches;
}

// What the samples of a step have in common.
class ReplayCheck {
 public:
  void operator()(const rollout::Sample& sample) {
    const bool has_candidates = !sample.candidates.empty();
    if (std::exchange(has_candidates_, has_candidates) == !has_candidates)
      throw BadInput("either every sample of a step has candidates, or none");
    if (has_candidates && !std::ranges::equal(sample.tokens, sample.candidates, [](Token token, const Tokens& set) {
          return std::ranges::find(set, token) != set.end();
        })) {
      throw BadInput("a sample needs one set of candidates for each completion token, with that token in it");
    }
    if (sample.routes.tokens() == 0) return;
    if (std::exchange(route_width_, sample.routes.width).value_or(sample.routes.width) != sample.routes.width)
      throw BadInput("the routes of a step's samples differ in width");
  }

 private:
  std::optional<bool> has_candidates_;
  std::optional<std::int64_t> route_width_;
};

struct Price {
  double alone, after_previous;
};

// The part of each sequence, if each part takes sequences until the next would bring it past the limit.
std::vector<int> fill_parts(const std::vector<Price>& prices, double limit) {
  std::vector<int> parts;
  int part = 0;
  double load = 0;
  for (const auto& [alone, after_previous] : prices) {
    load += after_previous;
    if (load > limit && !parts.empty()) {
      ++part;
      load = alone;
    }
    parts.push_back(part);
  }
  return parts;
}

}  // namespace

StepSize size_of(std::span<const rollout::Group> groups) {
  StepSize size;
  for (const rollout::Group& group : groups) {
    size.samples += std::ssize(group.samples);
    for (const rollout::Sample& sample : group.samples) size.tokens += std::ssize(sample.tokens);
  }
  return size;
}

Forest sort_samples(std::span<const rollout::Group> groups, bool all) {
  Forest forest;
  ReplayCheck check_replay;
  for (const rollout::Group& group : groups) {
    std::vector<Sequence> sequences;
    for (const rollout::Sample& sample : group.samples) {
      const bool masked = sample.tokens.empty() && sample.advantage == 0;
      if (masked) continue;
      std::vector<Sequence> branches = branches_of(group.prompt, sample);
      check_replay(sample);
      if (all || sample.advantage != 0) std::ranges::move(branches, std::back_inserter(sequences));
    }
    std::ranges::stable_sort(sequences, {}, &Sequence::inputs);
    if (!sequences.empty()) forest.push_back(std::move(sequences));
  }
  std::ranges::stable_sort(forest, {}, [](const auto& sequences) -> const Tokens& { return sequences.front().inputs; });
  return forest;
}

std::int64_t new_tokens(const Tokens& previous, const Tokens& next) {
  return next.end() - std::ranges::mismatch(previous, next).in2;
}

Forest share_of(Forest forest, int rank, int ranks, const Cost& cost) {
  if (ranks == 1 || forest.empty()) return forest;
  std::vector<Price> prices;
  const Tokens nothing;
  const Tokens* previous = &nothing;
  double too_low = 0, enough = 0;
  for (const std::vector<Sequence>& group : forest) {
    for (const auto& [inputs, predictors, sample, first, routes] : group) {
      const double head = cost.target * static_cast<double>(predictors.size());
      prices.push_back({head + cost.of_run(std::ssize(inputs), std::ssize(inputs)),
                        head + cost.of_run(new_tokens(*previous, inputs), std::ssize(inputs))});
      enough += prices.back().alone;
      previous = &inputs;
    }
  }
  for (int halving = 0; halving < 40; ++halving) {
    const double limit = (too_low + enough) / 2;
    (fill_parts(prices, limit).back() < ranks ? enough : too_low) = limit;
  }

  const std::vector<int> parts = fill_parts(prices, enough);
  Forest share;
  for (auto part = parts.begin(); std::vector<Sequence>& group : forest) {
    std::vector<Sequence> taken;
    for (Sequence& sequence : group) {
      if (*part++ == rank) taken.push_back(std::move(sequence));
    }
    if (!taken.empty()) share.push_back(std::move(taken));
  }
  return share;
}

}  // namespace noria::run
