#pragma once

#include <algorithm>

#include "noria/rollout/batch.h"

// A sample that grows turn by turn.
namespace noria::rollout {

// What the model has read and sampled on the newest branch, after the group's prompt.
inline Tokens context_of(const Sample& sample) {
  Tokens context;
  auto sampled = sample.tokens.begin();
  for (const Insertion& insertion : sample.insertions) {
    const auto end = sample.tokens.begin() + static_cast<std::ptrdiff_t>(insertion.before);
    context.insert(context.end(), sampled, end);
    context.resize(context.size() - insertion.dropped);
    context.insert(context.end(), insertion.tokens.begin(), insertion.tokens.end());
    sampled = end;
  }
  context.insert(context.end(), sampled, sample.tokens.end());
  return context;
}

// The routes that a request with this context need not bring. A server always computes the last token.
inline Routes routes_for(const Tokens& prompt, const Sample& sample, const Tokens& context) {
  const Routes& routes = sample.routes;
  if (routes.tokens() == 0) return {};
  const Tokens last = context_of(sample);
  const std::int64_t shared =
      std::min(std::ranges::mismatch(last, context).in1 - last.begin(), std::ssize(context) - 1);
  const std::int64_t known = std::min(routes.tokens(), std::ssize(prompt) + shared);
  return {routes.width, {routes.experts.begin(), routes.experts.begin() + known * routes.width}};
}

// The turn answers `context`, and its routes begin where the `known` ones end.
inline void append_turn(const Tokens& prompt, Sample& sample, const Tokens& context, Routes known, const Sample& turn) {
  const Tokens last = context_of(sample);
  const auto [gone, added] = std::ranges::mismatch(last, context);
  Routes& routes = sample.routes;
  const std::int64_t kept = std::min(routes.tokens(), std::ssize(prompt) + (gone - last.begin()));
  sample.insertions.push_back({.before = sample.tokens.size(),
                               .tokens = {added, context.end()},
                               .dropped = static_cast<std::size_t>(last.end() - gone),
                               .dropped_routes = {routes.experts.begin() + kept * routes.width, routes.experts.end()}});
  sample.tokens.insert(sample.tokens.end(), turn.tokens.begin(), turn.tokens.end());
  sample.logprobs.insert(sample.logprobs.end(), turn.logprobs.begin(), turn.logprobs.end());
  sample.versions.insert(sample.versions.end(), turn.versions.begin(), turn.versions.end());
  sample.candidates.insert(sample.candidates.end(), turn.candidates.begin(), turn.candidates.end());
  routes.width = std::max(routes.width, turn.routes.width);
  routes.experts = std::move(known.experts);
  routes.experts.insert(routes.experts.end(), turn.routes.experts.begin(), turn.routes.experts.end());
}

}  // namespace noria::rollout
