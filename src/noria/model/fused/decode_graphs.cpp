#include "noria/model/fused/decode_graphs.h"

#include <ATen/ops/empty.h>
#include <spdlog/spdlog.h>

#include <bit>

#include "noria/base/error.h"
#include "noria/model/fused/fused_kernels.h"
#include "noria/model/fused/lora.h"
#include "noria/model/fused/paged_attention.h"
#include "noria/model/pass.h"
#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

// Larger steps hide their launches.
constexpr int64_t kMostRows = 512;
constexpr std::size_t kMostGraphs = 128;

int64_t padded(int64_t rows) {
  if (rows <= 16) return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(rows)));
  return (rows + 15) / 16 * 16;
}

// Each change of adapter within a step may cost a tile.
int64_t tile_words(int64_t rows) { return std::min(rows, rows / cuda::kTileRows + 8) * fused::kTileWords; }

// Tokens, positions, slots, queries and tiles. The pages follow.
std::vector<int64_t> part_sizes(int64_t rows) {
  return {rows, rows, rows, rows * fused::PageTable::kQueryWords, tile_words(rows)};
}

std::vector<int64_t> words_of(const Layout& layout, int64_t rows, std::vector<int64_t> tiles) {
  std::vector<int64_t> words(3 * rows);
  fused::PageTable table;
  for (int64_t i = 0; i < rows; ++i) {
    if (i >= std::ssize(layout.spans)) {
      words[2 * rows + i] = -1;
      table.add_padding(i);
      continue;
    }
    const AttentionSpan& span = layout.spans[i];
    words[i] = layout.tokens[i];
    words[rows + i] = span.context();
    words[2 * rows + i] = span.slots.back();
    table.add(span);
  }
  tiles.resize(tile_words(rows));
  for (const auto* part : {&table.queries, &tiles, &table.pages}) words.insert(words.end(), part->begin(), part->end());
  return words;
}

}  // namespace

bool DecodeGraphs::suits(const Model& model) { return model.fused() != nullptr && model.fused()->fusions().all(); }

DecodeGraphs::DecodeGraphs(const Model& model, const Cache& store, int64_t most_rows, int64_t longest)
    : model_(model), store_(store), recorder_(model.device()) {
  const int64_t rows = padded(std::min(most_rows, kMostRows));
  const at::TensorOptions options = at::device(model.device());
  words_ =
      at::empty({c10::sum_integers(part_sizes(rows)) + rows * (longest / kPageSlots + 1)}, options.dtype(at::kLong));
  logits_ = at::empty({rows, model.config().vocab_size}, options.dtype(at::kFloat));
}

DecodeGraphs::Shape DecodeGraphs::shape_of(int64_t rows, const std::vector<AdapterRange>& adapters) const {
  Shape shape{.rows = padded(rows), .adapted = std::vector<bool>(model_.linears().size())};
  for (const AdapterRange& range : adapters) {
    shape.rank = std::max(shape.rank, range.adapter->padded_rank());
    for (std::size_t i = 0; i < shape.adapted.size(); ++i) {
      if (range.adapter->factors[i]) shape.adapted[i] = true;
    }
  }
  return shape;
}

void DecodeGraphs::run(const Shape& shape) const {
  // On the host, the kernels look only at an adapter's rank and layers.
  Adapter outline{{.r = shape.rank}, std::vector<std::optional<LoraFactors>>(shape.adapted.size())};
  for (std::size_t i = 0; i < shape.adapted.size(); ++i) {
    if (shape.adapted[i]) outline.factors[i].emplace();
  }
  std::vector<int64_t> sizes = part_sizes(shape.rows);
  sizes.push_back(words_.size(0) - c10::sum_integers(sizes));
  const std::vector<Tensor> parts = words_.split_with_sizes(sizes);
  PassInputs inputs{.tokens = parts[0],
                    .all = {shape.rows, parts[2], {all_rows(&outline, shape.rows), parts[4]}},
                    .rotations = rotations_at(model_, parts[1])};
  for (const HeadShape& heads : model_.inventory().attentions) {
    inputs.attentions.push_back(fused::paged_attention(heads, parts[3], parts[5]));
  }
  Arena arena(model_.device());
  Pass pass(model_, std::move(inputs), arena);
  Head(model_, pass.serve(store_), {}, arena).write_logits(logits_.narrow(0, 0, shape.rows));
}

// A step writes the same keys and values each time, so it can be run until its graph is known to be right.
std::function<void()> DecodeGraphs::record(const Shape& shape) {
  std::function<void()> replay = recorder_.record([this, shape] { run(shape); });
  if (model_.device().is_cpu()) return replay;
  // As bits, since a diverged adapter gives NaN.
  const Tensor logits = logits_.narrow(0, 0, shape.rows).view(at::kInt), expected = logits.clone();
  logits.zero_();
  replay();
  if (!logits.equal(expected)) throw Error("its logits are not those of the step itself");
  return replay;
}

Tensor DecodeGraphs::logits(const Layout& layout, const std::vector<AdapterRange>& adapters) {
  const int64_t rows = std::ssize(layout.tokens);
  if (rows != std::ssize(layout.spans) || rows > logits_.size(0)) return {};
  const Shape shape = shape_of(rows, adapters);
  std::vector<int64_t> tiles = fused::lora_tiles(adapters, shape.rows);
  if (shape.adapted[model_.head().index] || std::ssize(tiles) > tile_words(shape.rows)) return {};
  send_to(words_of(layout, shape.rows, std::move(tiles)), words_);

  if (!graphs_.contains(shape) && graphs_.size() == kMostGraphs) graphs_.clear();
  const auto [graph, is_new] = graphs_.try_emplace(shape);
  try {
    if (is_new) graph->second = record(shape);
  } catch (const std::exception& error) {
    spdlog::warn("steps of {} sequences run without a graph: {}", shape.rows, error.what());
  }
  if (!graph->second) return {};
  graph->second();
  return logits_.narrow(0, 0, rows);
}

}  // namespace noria::model
