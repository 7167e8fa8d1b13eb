#include "noria/model/loader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "noria/base/error.h"

namespace noria::model {
namespace {

template <class T>
std::size_t place_in(std::vector<T>& distinct, const T& value) {
  const auto place = static_cast<std::size_t>(std::ranges::find(distinct, value) - distinct.begin());
  if (place == distinct.size()) distinct.push_back(value);
  return place;
}

}  // namespace

Loader::Loader(const Config& config, Parameters* parameters, at::TensorOptions activations)
    : config_(config), parameters_(parameters), activations_(activations) {
  // Multimodal checkpoints have both of these spellings.
  for (const std::string prefix : {"model.language_model.", "language_model.model."}) {
    if (parameters != nullptr && parameters->contains(prefix + "embed_tokens.weight")) prefix_ = prefix;
  }
}

bool Loader::has(const std::string& name) const {
  return parameters_ != nullptr && parameters_->contains(prefix_ + name);
}

const Parameter* Loader::take(const std::string& name, at::IntArrayRef shape) {
  return take_stored(prefix_ + name, shape);
}

const Parameter* Loader::take_stored(const std::string& name, at::IntArrayRef shape) {
  if (parameters_ == nullptr) return nullptr;
  const auto found = parameters_->find(name);
  if (found == parameters_->end()) throw BadInput("the weights lack {}", name);
  if (const at::IntArrayRef actual = found->second.value.sizes(); actual != shape) {
    throw BadInput("{} has the shape {}, but config.json implies {}", name, actual.vec(), shape.vec());
  }
  return inventory_.sources[name] = &found->second;
}

const Linear& Loader::add(const std::string& name, const Parameter* weight, const Parameter* bias,
                          std::int64_t widths) {
  std::vector<Linear>& linears = inventory_.linears;
  return linears.emplace_back(
      Linear{name, linears.size(), weight, bias, std::exchange(factor_offset_, factor_offset_ + widths)});
}

Linear Loader::linear(const std::string& name, std::int64_t out, std::int64_t in, bool bias) {
  const Parameter* weight = take(name + ".weight", {out, in});
  return add(config_.module_prefix + name, weight, bias ? take(name + ".bias", {out}) : nullptr, out + in);
}

std::size_t Loader::rope(const Rope& rope) { return place_in(inventory_.ropes, rope); }

std::size_t Loader::attention(const HeadShape& shape) { return place_in(inventory_.attentions, shape); }

std::int64_t Loader::state(const DeltaNetSpec& spec) {
  inventory_.delta_net = spec;
  return inventory_.state_layers++;
}

std::int64_t Loader::route(std::int64_t experts) {
  return std::exchange(inventory_.route_width, inventory_.route_width + experts);
}

Inventory Loader::finish(const Parameter* embedding) && {
  const std::string head = prefix_.starts_with("language_model.") ? "language_model.lm_head.weight" : "lm_head.weight";
  // Like transformers, do not tie a stored head that differs from the embedding.
  const bool tied =
      config_.tied_embeddings && parameters_ != nullptr &&
      (!parameters_->contains(head) || parameters_->at(head).stored().cpu().equal(embedding->stored().cpu()));
  if (tied) inventory_.sources[head] = inventory_.sources[prefix_ + "embed_tokens.weight"];
  add("lm_head", tied ? embedding : take_stored(head, {config_.vocab_size, config_.hidden_size}), nullptr, 0);
  if (parameters_ == nullptr) return std::move(inventory_);
  for (const auto& entry : *parameters_) {
    const std::string& name = entry.first;
    if (!inventory_.sources.contains(name) && !name.ends_with("rotary_emb.inv_freq") &&
        std::ranges::none_of(config_.unused_prefixes, [&](const auto& start) { return name.starts_with(start); })) {
      throw BadInput("the weights hold {}, which this architecture and config.json do not use", name);
    }
  }
  return std::move(inventory_);
}

}  // namespace noria::model
