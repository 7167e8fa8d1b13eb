#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "noria/base/layout.h"

namespace noria::model::cpu {

// Queries that are computed together, because they read the same leading slots: consecutive tokens of one span, or the
// newest tokens of sequences with a common prefix. The layout must outlive it.
struct Bundle {
  struct Member {
    std::int64_t query;
    // How many of the shared slots it sees. If it has slots of its own, that is all of them.
    std::int64_t visible;
    // In the order in which they are best read.
    std::vector<std::int64_t> own;
    // How many of the first shared slots have left its window.
    std::int64_t expired = 0;
  };

  std::span<const std::int64_t> shared;
  std::vector<Member> members;
};

// Each query is in one bundle, and the costliest bundles come first. `decoding` bundles the spans of one token by
// prefix; without it no member has slots of its own. `window` is as in AttentionSpec.
std::vector<Bundle> plan_attention(std::span<const AttentionSpan> spans, bool decoding, std::int64_t window = 0);

}  // namespace noria::model::cpu
