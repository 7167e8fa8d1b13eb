#pragma once

#include <cstdint>
#include <set>

#include "noria/base/error.h"

namespace noria::resume {

// Which of a run's prompts, numbered in the order that they are drawn, are used up. They finish out of order, so one
// count would either repeat the quick ones or lose the slow ones.
struct PromptLedger {
  // Neither this prompt nor any later one is used up.
  std::int64_t next = 0;
  // The earlier ones that are not.
  std::set<std::int64_t> open{};

  void consume(std::int64_t prompt) {
    for (; next <= prompt; ++next) open.insert(next);
    if (open.erase(prompt) == 0) throw Error("prompt {} has been used twice", prompt);
  }
  bool operator==(const PromptLedger&) const = default;
};

}  // namespace noria::resume
