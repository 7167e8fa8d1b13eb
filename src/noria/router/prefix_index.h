#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <string_view>
#include <unordered_map>

namespace noria::router {

// Remembers which replica each recent prompt went to, and forgets the least recently used.
//
// It matches whole earlier prompts: the same prompt again (a group), or a longer one that starts with it (a next
// turn). Prompts that only share a template never match. Matching runs of fixed-size blocks instead would have to
// learn which blocks are the template, and cannot tell prompts apart inside their last partial block.
class PrefixIndex {
 public:
  struct Placement {
    std::size_t replica = 0;
    std::uint64_t id = 0;
    std::size_t requests = 0;  // Since the prompt came to this replica.
  };
  struct Match {
    Placement* placement = nullptr;  // Null if nothing matches. Valid until the next insert().
    bool exact = false;
  };

  explicit PrefixIndex(std::size_t capacity) : capacity_(capacity) {}

  // The longest earlier prompt in this scope that the prompt starts with.
  Match find(std::uint64_t scope, std::string_view prompt);
  // For a prompt that has no exact match.
  void insert(std::uint64_t scope, std::string_view prompt, Placement placement);

  std::size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    std::uint64_t hash;
    std::size_t bytes;
    Placement placement;
  };

  Placement* touch(std::uint64_t hash);

  std::size_t capacity_;
  std::list<Entry> entries_;  // Most recent first.
  std::unordered_map<std::uint64_t, std::list<Entry>::iterator> by_hash_;
  std::map<std::size_t, std::size_t> count_by_bytes_;
};

}  // namespace noria::router
