#include "noria/run/group_words.h"

#include <algorithm>
#include <bit>

#include "noria/base/error.h"

namespace noria::run {
namespace {

std::size_t words_for(std::size_t bytes) { return (bytes + sizeof(std::int64_t) - 1) / sizeof(std::int64_t); }

}  // namespace

std::vector<std::int64_t> to_words(std::span<const rollout::Group> groups) {
  std::vector<std::int64_t> words;
  const auto put = [&](const auto& values) {
    words.push_back(std::ssize(values));
    const auto bytes = std::as_bytes(std::span(values));
    const std::size_t first = words.size();
    words.resize(first + words_for(bytes.size()));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(words).subspan(first)).begin());
  };
  for (const rollout::Group& group : groups) {
    put(group.prompt);
    words.push_back(std::ssize(group.samples));
    for (const rollout::Sample& sample : group.samples) {
      put(sample.tokens);
      put(sample.logprobs);
      words.push_back(std::bit_cast<std::int64_t>(sample.advantage));
      words.push_back(std::ssize(sample.insertions));
      for (const rollout::Insertion& insertion : sample.insertions) {
        words.push_back(static_cast<std::int64_t>(insertion.before));
        words.push_back(static_cast<std::int64_t>(insertion.dropped));
        put(insertion.tokens);
        put(insertion.dropped_routes);
      }
      words.push_back(std::ssize(sample.candidates));
      for (const Tokens& set : sample.candidates) put(set);
      words.push_back(sample.routes.width);
      put(sample.routes.experts);
      put(sample.token_advantages);
    }
  }
  return words;
}

std::vector<rollout::Group> from_words(const std::vector<std::int64_t>& words) {
  std::size_t read = 0;
  const auto next = [&] { return words.at(read++); };
  const auto take = [&](auto& values) {
    values.resize(next());
    const auto bytes = std::as_writable_bytes(std::span(values));
    const auto rest = std::as_bytes(std::span(words).subspan(read));
    if (rest.size() < bytes.size()) throw Corrupt("the words of a batch end early");
    std::ranges::copy(rest.first(bytes.size()), bytes.begin());
    read += words_for(bytes.size());
  };
  std::vector<rollout::Group> groups;
  while (read < words.size()) {
    rollout::Group& group = groups.emplace_back();
    take(group.prompt);
    group.samples.resize(next());
    for (rollout::Sample& sample : group.samples) {
      take(sample.tokens);
      take(sample.logprobs);
      sample.advantage = std::bit_cast<double>(next());
      sample.insertions.resize(next());
      for (rollout::Insertion& insertion : sample.insertions) {
        insertion.before = next();
        insertion.dropped = next();
        take(insertion.tokens);
        take(insertion.dropped_routes);
      }
      sample.candidates.resize(next());
      for (Tokens& set : sample.candidates) take(set);
      sample.routes.width = next();
      take(sample.routes.experts);
      take(sample.token_advantages);
    }
  }
  return groups;
}

}  // namespace noria::run
