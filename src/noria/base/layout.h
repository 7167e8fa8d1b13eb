#pragma once

#include <cstdint>
#include <vector>

#include "noria/base/types.h"

namespace noria {

// A KV cache gives a sequence its slots in aligned runs of this many.
inline constexpr std::int64_t kPageSlots = 16;

// A run of consecutive tokens of one sequence. `slots` says where the keys and values of that sequence lie, from its
// first token to the last of this run, so sequences share a prefix by listing the same slots.
struct AttentionSpan {
  std::int64_t first_query = 0;
  std::int64_t queries = 0;
  std::vector<std::int64_t> slots;

  // Tokens of the sequence that come before this run.
  std::int64_t context() const { return static_cast<std::int64_t>(slots.size()) - queries; }
};

// The input of one forward pass: tokens of many sequences, back to back with no padding. The spans cover the tokens in
// order. In training a slot is an index into `tokens`; in serving it is a place in the KV cache.
struct Layout {
  Tokens tokens;
  std::vector<AttentionSpan> spans;
};

}  // namespace noria
