#pragma once

#include "noria/sync/shard_follower.h"
#include "noria/sync/shard_publisher.h"
#include "support/random_weights.h"

namespace noria::testing {

// Element by element, as a reference for tiles.
inline std::string cut_out(const TensorView& tensor, const Box& box) {
  const std::size_t width = dtype_bits(tensor.dtype) / 8;
  std::string values;
  for (std::size_t i = 0; i < box.elements(); ++i) {
    std::size_t rest = i, place = 0, stride = 1;
    for (std::size_t d = box.size.size(); d-- > 0; stride *= tensor.shape[d]) {
      place += (box.offset[d] + rest % box.size[d]) * stride;
      rest /= box.size[d];
    }
    values += text_of(tensor.data.subspan(place * width, width));
  }
  return values;
}

// Slice `index` of `parts` along a dimension, as torch.chunk cuts. It may be empty.
inline Box chunk_of(const Shape& shape, std::size_t dim, std::int64_t parts, std::int64_t index) {
  Box box = Box::whole(shape);
  const std::int64_t width = (shape[dim] + parts - 1) / parts;
  box.offset[dim] = std::min(shape[dim], index * width);
  box.size[dim] = std::min(width, shape[dim] - box.offset[dim]);
  return box;
}

// One process's copy of some boxes of a model.
struct LocalPart {
  LocalPart(RandomWeights& model, const Boxes& wanted) {
    for (const TensorView& tensor : read_only(model.views())) {
      if (!wanted.contains(tensor.name) || wanted.at(tensor.name).elements() == 0) continue;
      const Box& box = boxes[tensor.name] = wanted.at(tensor.name);
      parts.push_back({tensor, box});
      values.push_back(cut_out(tensor, box));
    }
  }

  std::vector<MutableTensorView> views() {
    std::vector<MutableTensorView> tensors(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto& [whole, box] = parts[i];
      tensors[i] = {{whole.name, whole.dtype, box.size}, std::as_writable_bytes(std::span(values[i]))};
    }
    return tensors;
  }
  bool matches(RandomWeights& model) const { return values == LocalPart(model, boxes).values; }

  Boxes boxes;
  std::vector<ShardLayout::Part> parts;
  std::vector<std::string> values;
};

// All the ranks of a trainer.
class ShardedTrainer {
 public:
  ShardedTrainer(RandomWeights& model, const std::vector<Boxes>& split, const std::map<std::string, Cut>& cuts,
                 const std::vector<std::shared_ptr<Bucket>>& buckets, const WeightPublisherOptions& options) {
    std::vector<std::vector<ShardLayout::Part>> parts;
    held_.reserve(split.size());
    parts.reserve(split.size());
    for (const Boxes& boxes : split) parts.push_back(held_.emplace_back(model, boxes).parts);
    const ShardLayout layout = ShardLayout::of(parts, cuts);
    std::vector<std::string> greetings;
    for (std::uint32_t rank = 0; rank < split.size(); ++rank) {
      ranks.push_back(std::make_unique<ShardPublisher>(buckets[rank % buckets.size()], layout, rank,
                                                       held_[rank].views(), held_[rank].boxes, options));
      greetings.push_back(ranks.back()->greeting());
    }
    for (const auto& rank : ranks) rank->start(greetings);
  }

  std::string publish_on(std::size_t rank, RandomWeights& model, Version version) {
    const LocalPart now(model, held_[rank].boxes);
    ranks[rank]->begin_writes();
    for (std::size_t i = 0; i < now.values.size(); ++i) ranks[rank]->write(i, 0, bytes_of(now.values[i]));
    return ranks[rank]->publish(version, version * 10);
  }
  void publish(RandomWeights& model, Version version) {
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) publish_on(rank, model, version);
  }
  void flush() {
    for (auto rank = ranks.rbegin(); rank != ranks.rend(); ++rank) (*rank)->flush();
  }

 private:
  std::vector<LocalPart> held_;

 public:
  std::vector<std::unique_ptr<ShardPublisher>> ranks;
};

// A small model with every kind of tensor, and its two splits.
struct ShardedModel {
  std::vector<TensorSpec> specs;
  std::map<std::string, Cut> cuts;

  // `scale` stretches the matrices.
  ShardedModel(std::uint32_t workers, std::int64_t scale)
      : specs{{"columns", Dtype::kBF16, {5 * scale, 4 * scale}},
              {"expert", Dtype::kF8E4M3, {3, 2 * scale}},
              {"norm", Dtype::kF32, {3}},
              {"rows", Dtype::kBF16, {4 * scale, 3 * scale}},
              {"scalar", Dtype::kI64, {}},
              {"stack", Dtype::kF32, {3, 4, 2}}},
        cuts{{"columns", {workers, 1}}, {"expert", {workers, {}, 1}}, {"rows", {workers, 0}}, {"stack", {2, 1}}} {}

  // Ranks cut the first dimension, or the last. Each has all of a scalar.
  std::vector<Boxes> training_split(std::int64_t ranks, bool by_columns = false) const {
    std::vector<Boxes> split(ranks);
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      for (const auto& [name, dtype, shape] : specs) {
        split[rank][name] = shape.empty() ? Box() : chunk_of(shape, by_columns ? shape.size() - 1 : 0, ranks, rank);
      }
    }
    return split;
  }

  // The number of workers divides that of the cuts.
  Boxes serving_part(std::uint32_t workers, std::uint32_t worker) const {
    Boxes boxes;
    for (const auto& [name, dtype, shape] : specs) {
      const Cut cut = cuts.contains(name) ? cuts.at(name) : Cut();
      const std::uint32_t parts = std::min(cut.parts, workers), index = worker * parts / workers;
      if (cut.dim) {
        boxes[name] = chunk_of(shape, *cut.dim, parts, index);
      } else if (cut.index * parts / cut.parts == index) {
        boxes[name] = Box::whole(shape);
      }
    }
    return boxes;
  }
};

}  // namespace noria::testing
