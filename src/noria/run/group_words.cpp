#include "noria/run/group_words.h"

#include <bit>

namespace noria::run {

std::vector<std::int64_t> to_words(std::span<const rollout::Group> groups) {
  std::vector<std::int64_t> words;
  const auto put = [&](const Tokens& tokens) {
    words.push_back(std::ssize(tokens));
    words.insert(words.end(), tokens.begin(), tokens.end());
  };
  for (const rollout::Group& group : groups) {
    put(group.prompt);
    words.push_back(std::ssize(group.samples));
    for (const rollout::Sample& sample : group.samples) {
      put(sample.tokens);
      for (const float logprob : sample.logprobs) words.push_back(std::bit_cast<std::int32_t>(logprob));
      words.push_back(std::bit_cast<std::int64_t>(sample.advantage));
      words.push_back(std::ssize(sample.insertions));
      for (const rollout::Insertion& insertion : sample.insertions) {
        words.push_back(static_cast<std::int64_t>(insertion.before));
        put(insertion.tokens);
      }
    }
  }
  return words;
}

std::vector<rollout::Group> from_words(const std::vector<std::int64_t>& words) {
  std::size_t read = 0;
  const auto next = [&] { return words.at(read++); };
  const auto take = [&](Tokens& tokens) {
    tokens.resize(next());
    for (Token& token : tokens) token = static_cast<Token>(next());
  };
  std::vector<rollout::Group> groups;
  while (read < words.size()) {
    rollout::Group& group = groups.emplace_back();
    take(group.prompt);
    group.samples.resize(next());
    for (rollout::Sample& sample : group.samples) {
      take(sample.tokens);
      sample.logprobs.resize(sample.tokens.size());
      for (float& logprob : sample.logprobs) logprob = std::bit_cast<float>(static_cast<std::int32_t>(next()));
      sample.advantage = std::bit_cast<double>(next());
      sample.insertions.resize(next());
      for (rollout::Insertion& insertion : sample.insertions) {
        insertion.before = next();
        take(insertion.tokens);
      }
    }
  }
  return groups;
}

}  // namespace noria::run
