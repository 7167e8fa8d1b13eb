#pragma once

#include "noria/rollout/batch.h"

// A sample that grows turn by turn.
namespace noria::rollout {

// Everything that the model has read and sampled so far, in order.
inline Tokens context_of(Tokens prompt, const Sample& sample) {
  auto sampled = sample.tokens.begin();
  for (const Insertion& insertion : sample.insertions) {
    const auto end = sample.tokens.begin() + static_cast<std::ptrdiff_t>(insertion.before);
    prompt.insert(prompt.end(), sampled, end);
    prompt.insert(prompt.end(), insertion.tokens.begin(), insertion.tokens.end());
    sampled = end;
  }
  prompt.insert(prompt.end(), sampled, sample.tokens.end());
  return prompt;
}

inline void append_turn(Sample& sample, const Sample& turn) {
  sample.tokens.insert(sample.tokens.end(), turn.tokens.begin(), turn.tokens.end());
  sample.logprobs.insert(sample.logprobs.end(), turn.logprobs.begin(), turn.logprobs.end());
  sample.versions.insert(sample.versions.end(), turn.versions.begin(), turn.versions.end());
  sample.candidates.insert(sample.candidates.end(), turn.candidates.begin(), turn.candidates.end());
  // A turn's routes begin where the sample's end.
  if (turn.routes.width > 0) sample.routes.width = turn.routes.width;
  sample.routes.experts.insert(sample.routes.experts.end(), turn.routes.experts.begin(), turn.routes.experts.end());
  sample.truncated = turn.truncated;
}

}  // namespace noria::rollout
