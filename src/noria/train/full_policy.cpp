#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "noria/base/parallel.h"
#include "noria/model/host_weights.h"
#include "noria/model/tensors.h"
#include "noria/train/policy.h"

namespace noria::train {
namespace {

using at::Tensor;

constexpr double kLargestHalf = 65504;

Tensor bits_of(const Tensor& x) { return x.view(-1).view(x.element_size() == 2 ? at::kShort : at::kInt); }

// The optimizer updates fp32 master weights, each on one rank. The forward pass reads them rounded to the checkpoint's
// type, which are exactly the weights that replicas get.
class FullPolicy final : public Policy {
 public:
  FullPolicy(model::Model& model, Ranks& ranks) : ranks_(ranks) {
    if (ranks.leads()) host_.emplace(model);
    std::vector<model::Parameter*> parameters;
    for (auto& [name, parameter] : model.parameters()) {
      if (model.source_of(name) != &parameter) continue;
      parameters.push_back(&parameter);
      trainables_.tensors.push_back({name});
      if (parameter.stored().scalar_type() == at::kHalf) trainables_.largest_value = kLargestHalf;
    }
    trainables_.give_gradients(parameters);
    trainables_.give_owners(ranks.count());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      Trained& trained = trainables_.tensors[i];
      if (trained.owner != ranks.rank()) continue;
      trained.value = parameters[i]->stored().to(model.device(), at::kFloat, false, /*copy=*/true);
    }
    for (std::size_t place = 0; const auto& [name, parameter] : model.parameters()) {
      const auto source = std::ranges::find(parameters, model.source_of(name));
      if (source != parameters.end()) {
        stored_.push_back({place, parameter.value, parameter.stored().scalar_type(),
                           trainables_.tensors[source - parameters.begin()]});
      }
      ++place;
    }
  }

  const model::Adapter* adapter() const override { return nullptr; }
  const Trainables& trainables() const override { return trainables_; }

  void apply_update(run::WeightWriter* writer) override {
    for (const auto& [place, live, type, master] : stored_) {
      Tensor values = master.value;
      if (ranks_.count() > 1) {
        values = values.defined() ? values.to(type) : at::empty_like(live, type);
        ranks_.broadcast(values, master.owner.value());
      }
      if (host_ && !host_->is_copy()) {
        write_whole(writer, place, values, type);
        continue;
      }
      values = values.to(type);
      if (host_) write_changes(writer, place, live, values);
      live.copy_(values);
    }
  }

  std::vector<MutableTensorView> weights() const override { return host_.value().views(); }

 private:
  // A tensor of the checkpoint, at its place in Model::parameters().
  struct Stored {
    std::size_t place;
    Tensor live;
    // In the checkpoint. The live tensor may be its rounding.
    at::ScalarType type;
    Trained master;
  };

  // Rounds host values and writes them to the host's weights, a cached slice at a time.
  void write_whole(run::WeightWriter* writer, std::size_t place, const Tensor& values, at::ScalarType type) {
    // ATen does not split an operation of this size over its own threads.
    constexpr std::int64_t kSlice = 32 * 1024;
    const MutableBytes weights = host_.value().views()[place].data;
    parallel_for((values.numel() + kSlice - 1) / kSlice, [&](std::int64_t slice) {
      const std::int64_t first = slice * kSlice;
      const Tensor rounded = values.view(-1).slice(0, first, first + kSlice).to(type);
      const Bytes bytes = model::to_view("", rounded).data;
      if (writer != nullptr) return writer->write(place, first, bytes);
      std::ranges::copy(bytes, weights.begin() + first * rounded.element_size());
    });
  }

  // Compares on the device, so that only what has changed crosses to the host.
  void write_changes(run::WeightWriter* writer, std::size_t place, const Tensor& before, const Tensor& after) {
    const bool comparable = writer != nullptr && before.scalar_type() == after.scalar_type();
    const Tensor changed = comparable ? bits_of(before).ne(bits_of(after)).nonzero().view(-1) : Tensor();
    if (!comparable || changed.numel() > after.numel() / 8)
      return write_whole(writer, place, after.cpu(), after.scalar_type());
    const Tensor positions = changed.cpu().contiguous(), values = after.take(changed).cpu();
    writer->write_at(place, std::span(positions.const_data_ptr<std::int64_t>(), positions.numel()),
                     model::to_view("", values).data);
  }

  Ranks& ranks_;
  std::optional<model::HostWeights> host_;
  Trainables trainables_;
  std::vector<Stored> stored_;
};

}  // namespace

std::unique_ptr<Policy> full_policy(model::Model& model, Ranks& ranks) {
  return std::make_unique<FullPolicy>(model, ranks);
}

}  // namespace noria::train
