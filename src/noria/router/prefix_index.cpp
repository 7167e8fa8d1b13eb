#include "noria/router/prefix_index.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

namespace noria::router {
namespace {

std::uint64_t hash_of(std::uint64_t scope, std::string_view prompt) {
  return XXH3_64bits_withSeed(prompt.data(), prompt.size(), scope);
}

}  // namespace

PrefixIndex::Match PrefixIndex::find(std::uint64_t scope, std::string_view prompt) {
  if (Placement* same = touch(hash_of(scope, prompt))) return {.placement = same, .exact = true};

  // One pass over the prompt, with a look-up at each length that an earlier prompt has.
  XXH3_state_t state{};
  XXH3_64bits_reset_withSeed(&state, scope);
  Match longest;
  std::size_t hashed = 0;
  for (const auto& [bytes, count] : count_by_bytes_) {
    if (bytes >= prompt.size()) break;
    XXH3_64bits_update(&state, prompt.data() + hashed, bytes - hashed);
    hashed = bytes;
    if (Placement* shorter = touch(XXH3_64bits_digest(&state))) longest.placement = shorter;
  }
  return longest;
}

void PrefixIndex::insert(std::uint64_t scope, std::string_view prompt, Placement placement) {
  // Every prompt starts with the empty one.
  if (prompt.empty()) return;
  entries_.push_front({.hash = hash_of(scope, prompt), .bytes = prompt.size(), .placement = placement});
  by_hash_[entries_.front().hash] = entries_.begin();
  ++count_by_bytes_[prompt.size()];
  if (entries_.size() <= capacity_) return;

  const Entry& oldest = entries_.back();
  by_hash_.erase(oldest.hash);
  if (--count_by_bytes_[oldest.bytes] == 0) count_by_bytes_.erase(oldest.bytes);
  entries_.pop_back();
}

PrefixIndex::Placement* PrefixIndex::touch(std::uint64_t hash) {
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return &found->second->placement;
}

}  // namespace noria::router
