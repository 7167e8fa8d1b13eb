#pragma once

#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/base/layout.h"
#include "noria/base/types.h"

namespace noria::serve {

inline constexpr std::int64_t kBlockTokens = kPageSlots;

// Cached keys and values are shared only within one scope. `weights` is never reused for other weights.
struct Scope {
  std::uint64_t weights = 0;
  std::string salt{};

  auto operator<=>(const Scope&) const = default;
};

// Slots whose keys and values are to be duplicated before the next forward pass.
struct SlotCopy {
  std::int64_t from, to, count;
};

// Decides which slots of the KV store hold which tokens. It has no tensors.
//
// Whole blocks are shared by reference. The matching start of one more block is copied, so that the samples of a group
// reuse all of their prompt but its last token, however short it is. Keys are the tokens themselves, not hashes.
class BlockCache {
 public:
  // The blocks of one sequence.
  struct Chain {
    Scope scope{};
    std::vector<std::int64_t> blocks{};
    // Leading blocks that are full and published, and the identity of the last of them.
    std::int64_t sealed = 0;
    std::uint64_t parent = 0;

    std::int64_t slot(std::int64_t token) const {
      return blocks[token / kBlockTokens] * kBlockTokens + token % kBlockTokens;
    }
  };

  struct Match {
    Chain chain;
    std::int64_t partial_block = 0;
    std::int64_t partial_tokens = 0;

    std::int64_t tokens() const { return chain.sealed * kBlockTokens + partial_tokens; }
  };

  explicit BlockCache(std::int64_t blocks);

  // The longest cached start of these tokens. It is valid until the cache changes.
  Match find(const Scope& scope, std::span<const Token> tokens) const;
  // Starts a chain from a match with room for `tokens`, or changes nothing if there is no room.
  std::optional<Chain> claim(Match match, std::int64_t tokens, std::vector<SlotCopy>& copies);
  // Makes room for `tokens` in all, or changes nothing and returns false.
  bool grow(Chain& chain, std::int64_t tokens);
  // Lets others find the chain's computed tokens. The owner may go on appending to a partly filled block.
  void publish(Chain& chain, std::span<const Token> computed);
  // Unused blocks stay findable until their room is needed, least recently used first.
  void release(Chain& chain);

  // Makes everything unfindable, or what one set of weights computed. Chains in use keep their blocks.
  void forget(std::optional<std::uint64_t> weights = std::nullopt);

  std::int64_t capacity() const { return std::ssize(blocks_); }
  std::int64_t in_use() const { return capacity() - std::ssize(unused_); }

 private:
  struct Key {
    Scope scope;
    std::uint64_t parent;
    Tokens tokens;

    auto operator<=>(const Key&) const = default;
  };
  using Index = std::map<Key, std::int64_t>;

  struct Block {
    int users = 0;
    std::uint64_t identity = 0;
    std::optional<Index::iterator> entry;
    std::list<std::int64_t>::iterator place_when_unused;
  };

  void use(std::int64_t block);
  void unpublish(std::int64_t block);

  std::vector<Block> blocks_;
  // Next to be taken first.
  std::list<std::int64_t> unused_;
  Index index_;
  std::uint64_t identities_ = 0;
};

}  // namespace noria::serve
