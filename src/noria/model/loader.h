#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "noria/model/attention.h"
#include "noria/model/config/config.h"
#include "noria/model/parameter.h"

namespace noria::model {

// What the blocks of a model have asked for. A pass prepares each RoPE and each kind of attention once, for all of
// them.
struct Inventory {
  std::vector<Linear> linears;
  // The parameter that the decoder reads for each name of the checkpoint.
  std::map<std::string, Parameter*> sources;
  std::vector<Rope> ropes;
  std::vector<HeadShape> attentions;
  std::optional<DeltaNetSpec> delta_net;
  // The blocks that keep keys and values in a cache, and those that keep a state.
  std::int64_t key_layers = 0, state_layers = 0;
  // The experts that a token meets in all the layers together.
  std::int64_t route_width = 0;
};

// Gives blocks their weights, and notes what they need. Names count from the decoder, as in "layers.0.mlp.up_proj".
// Throws BadInput for a tensor that is missing or has another shape.
class Loader {
 public:
  using Parameters = std::map<std::string, Parameter>;

  // Without `parameters` every weight is null, and only the inventory is of use.
  Loader(const Config& config, Parameters* parameters, at::TensorOptions activations);

  const Config& config() const { return config_; }
  at::TensorOptions activations() const { return activations_; }

  bool has(const std::string& name) const;
  const Parameter* take(const std::string& name, at::IntArrayRef shape);
  // A layer that an adapter may cover. A new adapter draws its values in the order of these calls.
  Linear linear(const std::string& name, std::int64_t out, std::int64_t in, bool bias = false);

  // Each returns a place among its kind.
  std::size_t rope(const Rope& rope);
  std::size_t attention(const HeadShape& shape);
  std::int64_t keys() { return inventory_.key_layers++; }
  std::int64_t state(const DeltaNetSpec& spec);
  std::int64_t route(std::int64_t experts);

  // Adds the head as the last linear layer. Throws BadInput for a tensor that nothing has taken.
  Inventory finish(const Parameter* embedding) &&;

 private:
  const Parameter* take_stored(const std::string& name, at::IntArrayRef shape);
  const Linear& add(const std::string& name, const Parameter* weight, const Parameter* bias, std::int64_t widths);

  const Config& config_;
  Parameters* parameters_;
  at::TensorOptions activations_;
  // Of the decoder's names in this checkpoint.
  std::string prefix_ = "model.";
  std::int64_t factor_offset_ = 0;
  Inventory inventory_;
};

}  // namespace noria::model
