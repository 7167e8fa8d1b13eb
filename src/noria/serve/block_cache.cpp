#include "noria/serve/block_cache.h"

#include <algorithm>

namespace noria::serve {
namespace {

std::int64_t blocks_for(std::int64_t tokens) { return (tokens + kBlockTokens - 1) / kBlockTokens; }

Tokens block_at(std::span<const Token> tokens, std::int64_t block) {
  const auto rest = tokens.subspan(block * kBlockTokens);
  return {rest.begin(), rest.begin() + std::min(kBlockTokens, std::ssize(rest))};
}

}  // namespace

BlockCache::BlockCache(std::int64_t blocks) : blocks_(blocks) {
  for (std::int64_t i = 0; i < blocks; ++i) blocks_[i].place_when_unused = unused_.insert(unused_.end(), i);
}

BlockCache::Match BlockCache::find(const Scope& scope, std::span<const Token> tokens) const {
  Match match{.chain = {.scope = scope}};
  for (Chain& chain = match.chain;; ++chain.sealed) {
    const Key key{scope, chain.parent, block_at(tokens, chain.sealed)};
    // In sorted order, the entry that shares the most with a key is one of its two neighbours.
    const auto after = index_.lower_bound(key);
    match.partial_tokens = 0;
    for (const auto entry : {after, after == index_.begin() ? index_.end() : std::prev(after)}) {
      if (entry == index_.end() || entry->first.parent != key.parent || entry->first.scope != scope) continue;
      const std::int64_t shared = std::ranges::mismatch(key.tokens, entry->first.tokens).in1 - key.tokens.begin();
      if (shared <= match.partial_tokens) continue;
      match.partial_tokens = shared;
      match.partial_block = entry->second;
    }
    if (match.partial_tokens < kBlockTokens) return match;
    chain.blocks.push_back(match.partial_block);
    chain.parent = blocks_[match.partial_block].identity;
  }
}

std::optional<BlockCache::Chain> BlockCache::claim(Match match, std::int64_t tokens, std::vector<SlotCopy>& copies) {
  Chain& chain = match.chain;
  const auto shared = std::ranges::count_if(chain.blocks, [&](std::int64_t b) { return blocks_[b].users > 0; });
  if (blocks_for(tokens) - shared > std::ssize(unused_)) return std::nullopt;
  for (const std::int64_t block : chain.blocks) use(block);
  grow(chain, tokens);
  // Even if the source was just taken, its content lasts until the forward pass, and copies run in order before that.
  if (match.partial_tokens > 0 && chain.blocks[chain.sealed] != match.partial_block) {
    copies.push_back(
        {match.partial_block * kBlockTokens, chain.blocks[chain.sealed] * kBlockTokens, match.partial_tokens});
  }
  return std::move(chain);
}

bool BlockCache::grow(Chain& chain, std::int64_t tokens) {
  if (blocks_for(tokens) - std::ssize(chain.blocks) > std::ssize(unused_)) return false;
  while (std::ssize(chain.blocks) < blocks_for(tokens)) {
    const std::int64_t block = unused_.front();
    use(block);
    unpublish(block);
    chain.blocks.push_back(block);
  }
  return true;
}

void BlockCache::publish(Chain& chain, std::span<const Token> computed) {
  for (; chain.sealed < blocks_for(std::ssize(computed)); ++chain.sealed) {
    const std::int64_t block = chain.blocks[chain.sealed];
    unpublish(block);
    const auto [entry, added] = index_.emplace(Key{chain.scope, chain.parent, block_at(computed, chain.sealed)}, block);
    if (added) {
      blocks_[block].entry = entry;
      blocks_[block].identity = ++identities_;
    }
    if (std::ssize(entry->first.tokens) < kBlockTokens) return;
    // Where another block has the same content, later blocks are filed under that one.
    chain.parent = blocks_[entry->second].identity;
  }
}

void BlockCache::release(Chain& chain) {
  // The end first, since a block is of no use without those before it.
  for (; !chain.blocks.empty(); chain.blocks.pop_back()) {
    Block& block = blocks_[chain.blocks.back()];
    if (--block.users > 0) continue;
    block.place_when_unused = unused_.insert(block.entry ? unused_.end() : unused_.begin(), chain.blocks.back());
  }
  chain.sealed = 0;
  chain.parent = 0;
}

void BlockCache::forget(std::optional<std::uint64_t> weights) {
  auto entry = index_.lower_bound({{weights.value_or(0)}, 0, {}});
  while (entry != index_.end() && (!weights || entry->first.scope.weights == *weights)) {
    const std::int64_t block = (entry++)->second;
    unpublish(block);
    // Taking these first keeps the host from touching fresh memory.
    if (blocks_[block].users == 0) unused_.splice(unused_.begin(), unused_, blocks_[block].place_when_unused);
  }
}

void BlockCache::use(std::int64_t block) {
  if (blocks_[block].users++ == 0) unused_.erase(blocks_[block].place_when_unused);
}

void BlockCache::unpublish(std::int64_t block) {
  if (auto& entry = blocks_[block].entry) {
    index_.erase(*entry);
    entry.reset();
  }
}

}  // namespace noria::serve
