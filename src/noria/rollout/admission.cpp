#include "noria/rollout/admission.h"

#include <algorithm>

#include "noria/base/error.h"

namespace noria::rollout {

void Admission::prefetch_for(int slots) {
  prefetch_ = std::max(prefetch_, std::size_t{0} + options_.groups_per_step + slots / options_.num_generations);
}

void Admission::add(Prompt prompt) {
  if (prompt.tokens.empty() && !options_.episodes) throw BadInput("prompt {} has no tokens", prompt.id);
  if (prompts_wanted() == 0) throw Error("the queue of prompts is full at {}", prompts_.size());
  prompts_.push_back(std::move(prompt));
}

bool Admission::has_place(std::int64_t live_groups, Version served) const {
  return live_groups < schedule_.places_for(served) && live_groups < options_.queue_maxsize / options_.num_generations;
}

std::optional<Prompt> Admission::admit(std::int64_t live_groups, Version served, Seconds now) {
  auto& source = returned_.empty() ? prompts_ : returned_;
  const bool behind = served < schedule_.version();
  if (source.empty() || !has_place(live_groups, served) || !lookahead_.admits(live_groups, behind, now))
    return std::nullopt;
  Prompt prompt = std::move(source.front());
  source.pop_front();
  return prompt;
}

}  // namespace noria::rollout
