#include "noria/router/prefix_index.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

namespace noria::router {
namespace {

// A token id takes about six bytes, and a token of text about four.
constexpr std::size_t kBlockBytes = 128;
constexpr std::size_t kMaxRedoneBytes = 64;
constexpr std::size_t kMinTurnBytes = 16;
// Short questions after one template have one stem. Only the newest of them can be continued.
constexpr std::size_t kMaxTailsCompared = 512;
constexpr std::size_t kUsualGroup = 8;

std::uint64_t hash_of(std::uint64_t seed, std::string_view bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace

bool PrefixIndex::Entry::has_few_followers() const { return followers < std::max(placement.requests, kUsualGroup); }

bool PrefixIndex::Entry::continued_by(std::size_t stem_bytes, std::string_view rest, std::size_t common) {
  const std::string_view lacking = std::string_view(tail).substr(common);
  if (lacking.empty()) return true;
  const bool longer = rest.size() >= tail.size() + kMinTurnBytes;
  if (longer && rest.ends_with(lacking)) return true;
  // Less than half of a short prompt does not tie the two together.
  if (stem_bytes + common < lacking.size()) return false;
  shared = shared || !longer || !answered;
  return !shared && has_few_followers();
}

PrefixIndex::Match PrefixIndex::find(std::uint64_t scope, std::string_view prompt) {
  Match match{.hash = hash_of(scope, prompt)};
  if (Entry* same = touch(match.hash)) return {.hash = match.hash, .placement = &same->placement, .exact = true};

  Entry* best = nullptr;
  std::size_t most_common = 0;
  std::size_t growth = 0;
  std::uint64_t stem = scope;
  for (std::size_t start = 0; start < prompt.size(); start += kBlockBytes) {
    const std::string_view rest = prompt.substr(start);
    if (const auto tails = by_stem_.find(stem); tails != by_stem_.end()) {
      std::size_t compared = 0;
      for (Entry* entry : tails->second) {
        if (++compared > kMaxTailsCompared) break;
        const std::string_view tail = entry->tail;
        std::size_t common = tail.size() - std::min(tail.size(), kMaxRedoneBytes);
        if (!rest.starts_with(tail.substr(0, common))) continue;
        while (common < tail.size() && common < rest.size() && rest[common] == tail[common]) ++common;
        if (!entry->continued_by(start, rest, common) || start + common <= most_common) continue;
        best = entry;
        most_common = start + common;
        growth = rest.size() - tail.size();
      }
    }
    stem = hash_of(stem, rest.substr(0, kBlockBytes));
  }
  if (best == nullptr) return match;
  touch(best->hash);
  match.placement = &best->placement;
  match.next_turn = best->answered && growth >= kMinTurnBytes && best->has_few_followers();
  ++best->followers;
  return match;
}

void PrefixIndex::insert(std::uint64_t scope, std::string_view prompt, Placement placement) {
  // Every prompt starts with the empty one.
  if (prompt.empty()) return;
  std::uint64_t stem = scope;
  std::string_view tail = prompt;
  for (; tail.size() >= kBlockBytes + kMaxRedoneBytes; tail.remove_prefix(kBlockBytes))
    stem = hash_of(stem, tail.substr(0, kBlockBytes));

  Entry& entry = entries_.emplace_front(Entry{hash_of(scope, prompt), stem, std::string(tail), placement});
  by_hash_[entry.hash] = entries_.begin();
  std::list<Entry*>& tails = by_stem_[stem];
  entry.place_under_stem = tails.insert(tails.begin(), &entry);
  if (entries_.size() <= capacity_) return;

  const Entry& oldest = entries_.back();
  by_hash_.erase(oldest.hash);
  const auto siblings = by_stem_.find(oldest.stem);
  siblings->second.erase(oldest.place_under_stem);
  if (siblings->second.empty()) by_stem_.erase(siblings);
  entries_.pop_back();
}

void PrefixIndex::mark_answered(std::uint64_t hash) {
  if (const auto found = by_hash_.find(hash); found != by_hash_.end()) found->second->answered = true;
}

PrefixIndex::Entry* PrefixIndex::touch(std::uint64_t hash) {
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return &*found->second;
}

}  // namespace noria::router
