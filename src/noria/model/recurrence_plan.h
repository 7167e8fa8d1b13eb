#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "noria/base/layout.h"

// The order in which a recurrent block meets the tokens of a layout. It has no tensors.
//
// In training, a span that branches off another starts from the state at that token. In serving, `cells` gives each
// span the place that holds its sequence's state before and after the pass; it is empty in training.
namespace noria::model {

// Consecutive tokens that update a state together. Only its last token can have several successors.
struct Chunk {
  static constexpr std::int64_t kMostRows = 32, kNone = -1;

  std::int64_t first_row, rows;
  // The chunk whose last state it starts from. Without one it starts from its cell, or from zero if `fresh`.
  std::int64_t parent = kNone;
  bool fresh = true;
  // Where its state lies: a cell, or in training a place that its tree's chunks take in turn. A chunk that has its
  // parent's place overwrites that state, which no later chunk needs.
  std::int64_t place = 0;
};

// Chunks that depend on no others, each after its parent. Parents count within the tree.
struct ChunkTree {
  std::vector<Chunk> chunks;
  std::int64_t places = 0;
};

std::vector<ChunkTree> plan_chunks(std::span<const AttentionSpan> spans, std::span<const std::int64_t> cells);

// What a causal convolution reads, as rows of a table: the pass's tokens, a row of zeros, and then the rows that come
// from a cache, in which each cell has taps - 1 rows.
struct Taps {
  // For each token, oldest first.
  std::vector<std::int64_t> rows;
  // The cache's rows that end the table.
  std::vector<std::int64_t> loaded;
  // The table's rows that the cache keeps afterwards, and where.
  std::vector<std::int64_t> saved, saved_to;
};

Taps plan_taps(std::span<const AttentionSpan> spans, std::span<const std::int64_t> cells, std::int64_t taps);

}  // namespace noria::model
