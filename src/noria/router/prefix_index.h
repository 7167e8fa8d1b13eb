#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstddef>
#include <cstdint>
#include <list>
#include <string>
#include <string_view>

namespace noria::router {

// Remembers which replica each recent prompt went to, and forgets the least recently used.
//
// It matches whole earlier prompts: the same prompt again (a group), or a longer one that continues it (a next turn).
// Prompts that only share a template never match. Matching runs of fixed-size blocks instead would have to learn which
// blocks are the template, and cannot tell prompts apart inside their last partial block.
//
// A chat template may render the end of a prompt anew once it has been answered, as when it drops an opening <think>.
// So a longer prompt also continues one whose last few tokens it lacks, if either of these holds:
// - It ends with those very tokens, so they are the template's cue for an answer.
// - The earlier prompt has been answered, and no other prompt has shared as much with it without continuing it.
class PrefixIndex {
 public:
  struct Placement {
    std::size_t replica = 0;
    std::uint64_t id = 0;
    std::size_t requests = 0;  // Since the prompt came to this replica.
  };
  struct Match {
    std::uint64_t hash = 0;          // Of the prompt that was looked for.
    Placement* placement = nullptr;  // Null if nothing matches. Valid until the next insert().
    bool exact = false;
    // It adds a turn to a prompt that has been answered, and too few others have done so for that to be a template.
    bool next_turn = false;
  };

  explicit PrefixIndex(std::size_t capacity) : capacity_(capacity) {}

  // The earlier prompt in this scope that shares the most with the prompt, of those that it repeats or continues.
  Match find(std::uint64_t scope, std::string_view prompt);
  // For a prompt that has no exact match.
  void insert(std::uint64_t scope, std::string_view prompt, Placement placement);
  void mark_answered(std::uint64_t hash);

  std::size_t size() const { return entries_.size(); }

 private:
  // A prompt is kept as the hash of its first blocks, the stem, and the bytes after those, the tail.
  struct Entry {
    std::uint64_t hash;
    std::uint64_t stem;
    std::string tail;
    Placement placement;
    std::size_t followers = 0;
    bool answered = false;
    bool shared = false;
    std::list<Entry*>::iterator place_under_stem{};

    // `rest` is a prompt after the same stem, and `common` how much of the tail it starts with: nearly all.
    bool continued_by(std::size_t stem_bytes, std::string_view rest, std::size_t common);
    bool has_few_followers() const;
  };

  Entry* touch(std::uint64_t hash);

  std::size_t capacity_;
  std::list<Entry> entries_;  // Most recent first.
  boost::unordered_flat_map<std::uint64_t, std::list<Entry>::iterator> by_hash_;
  boost::unordered_flat_map<std::uint64_t, std::list<Entry*>> by_stem_;  // Newest first.
};

}  // namespace noria::router
