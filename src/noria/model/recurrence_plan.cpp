#include "noria/model/recurrence_plan.h"

#include <algorithm>

namespace noria::model {
namespace {

using std::int64_t;

int64_t tokens_of(std::span<const AttentionSpan> spans) { return spans.back().first_query + spans.back().queries; }

// A parent's last child takes over its place, and a leaf frees its own.
void give_places(ChunkTree& tree) {
  std::vector<int64_t> children(tree.chunks.size()), idle;
  for (const Chunk& chunk : tree.chunks) {
    if (chunk.parent != Chunk::kNone) ++children[chunk.parent];
  }
  for (std::size_t i = 0; i < tree.chunks.size(); ++i) {
    Chunk& chunk = tree.chunks[i];
    if (chunk.parent != Chunk::kNone && --children[chunk.parent] == 0) {
      chunk.place = tree.chunks[chunk.parent].place;
    } else if (idle.empty()) {
      chunk.place = tree.places++;
    } else {
      chunk.place = idle.back();
      idle.pop_back();
    }
    if (children[i] == 0) idle.push_back(chunk.place);
  }
}

// Covers [first, end) with chunks of about equal length.
void add_chunks(ChunkTree& tree, int64_t first, int64_t end, Chunk like) {
  for (int64_t left = (end - first + Chunk::kMostRows - 1) / Chunk::kMostRows; left > 0; --left) {
    like.first_row = first, like.rows = (end - first) / left;
    tree.chunks.push_back(like);
    first += like.rows, like.parent = std::ssize(tree.chunks) - 1;
  }
}

std::vector<ChunkTree> chunks_of_tree(std::span<const AttentionSpan> spans) {
  std::vector<bool> ends(tokens_of(spans));
  for (const AttentionSpan& span : spans) {
    ends[span.slots.back()] = true;
    if (span.context() > 0) ends[span.slots[span.context() - 1]] = true;
  }
  std::vector<ChunkTree> trees;
  // The tree and the chunk that end at a token.
  std::vector<std::pair<int64_t, int64_t>> ending(ends.size());
  for (const AttentionSpan& span : spans) {
    auto [tree, parent] =
        span.context() > 0 ? ending[span.slots[span.context() - 1]] : std::pair(std::ssize(trees), Chunk::kNone);
    if (parent == Chunk::kNone) trees.emplace_back();
    for (int64_t first = span.first_query, row = first; row < span.first_query + span.queries; ++row) {
      if (!ends[row]) continue;
      add_chunks(trees[tree], first, row + 1, {.first_row = 0, .rows = 0, .parent = parent});
      first = row + 1, parent = std::ssize(trees[tree].chunks) - 1;
      ending[row] = {tree, parent};
    }
  }
  for (ChunkTree& tree : trees) give_places(tree);
  return trees;
}

}  // namespace

std::vector<ChunkTree> plan_chunks(std::span<const AttentionSpan> spans, std::span<const int64_t> cells) {
  if (cells.empty()) return chunks_of_tree(spans);
  std::vector<ChunkTree> trees(spans.size());
  for (std::size_t i = 0; i < spans.size(); ++i) {
    add_chunks(trees[i], spans[i].first_query, spans[i].first_query + spans[i].queries,
               {.first_row = 0, .rows = 0, .fresh = spans[i].context() == 0, .place = cells[i]});
  }
  return trees;
}

Taps plan_taps(std::span<const AttentionSpan> spans, std::span<const int64_t> cells, int64_t taps) {
  const int64_t zeros = tokens_of(spans), kept = taps - 1;
  Taps plan;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const AttentionSpan& span = spans[i];
    const int64_t loaded_end = zeros + 1 + std::ssize(plan.loaded) + kept;
    // By distance from the span's first token.
    const auto row = [&](int64_t at) {
      if (at >= 0) return span.first_query + at;
      if (span.context() + at < 0) return zeros;
      return cells.empty() ? span.slots[span.context() + at] : loaded_end + at;
    };
    for (int64_t token = 0; token < span.queries; ++token) {
      for (int64_t at = token - kept; at <= token; ++at) plan.rows.push_back(row(at));
    }
    for (int64_t j = 0; j < kept && !cells.empty(); ++j) {
      if (span.context() > 0) plan.loaded.push_back(cells[i] * kept + j);
      plan.saved.push_back(row(span.queries - kept + j));
      plan.saved_to.push_back(cells[i] * kept + j);
    }
  }
  return plan;
}

}  // namespace noria::model
