#include "noria/model/model.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "noria/base/error.h"
#include "noria/model/arena.h"
#include "noria/model/kernels.h"
#include "noria/model/tensors.h"
#include "noria/weights/checkpoint.h"

namespace noria::model {
namespace {

at::Device usable_device(const std::string& name) {
  try {
    return at::empty({1}, at::Device(name)).device();
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    throw BadInput("device \"{}\" is not usable: {}", name, cause.substr(0, cause.find('\n')));
  }
}

}  // namespace

Model::Model(const std::filesystem::path& folder, const ModelOptions& options)
    : config_(read_config(folder)), device_(usable_device(options.device)) {
  const Checkpoint checkpoint = Checkpoint::open(folder);
  try {
    Arena memory(device_);
    for (const TensorView& view : checkpoint.tensors()) {
      copy_in(view.data, parameters_[view.name].value = memory.take(view.shape, scalar_type(view)));
    }
    take_all();
    choose_arithmetic(options);
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", folder.string(), error.what());
  }
}

void Model::choose_arithmetic(const ModelOptions& options) {
  const bool stored_so = std::ranges::all_of(
      linears_, [](const Linear& linear) { return linear.weight->value.scalar_type() == at::kBFloat16; });
  const bool bf16 = options.bf16.value_or(stored_so && !device_.is_cpu());
  if (bf16 && !stored_so) throw BadInput("bf16 needs weights that are stored as BF16");
  const bool portable = !device_.is_cpu() || options.portable_kernels;
  if (bf16 && portable) compute_type_ = at::kBFloat16;
  kernels_ = portable ? &portable_kernels() : &vector_kernels(bf16);
}

Parameter* Model::source_of(const std::string& name) const {
  const auto found = sources_.find(name);
  return found == sources_.end() ? nullptr : found->second;
}

const Parameter* Model::take(const std::string& name, at::IntArrayRef shape) {
  const auto found = parameters_.find(name);
  if (found == parameters_.end()) throw BadInput("the weights lack {}", name);
  if (const at::IntArrayRef actual = found->second.value.sizes(); actual != shape) {
    throw BadInput("{} has the shape {}, but config.json implies {}", name, actual.vec(), shape.vec());
  }
  return sources_[name] = &found->second;
}

Linear Model::take_linear(const std::string& name, std::int64_t out, std::int64_t in, bool bias) {
  linears_.push_back(
      {name, linears_.size(), take(name + ".weight", {out, in}), bias ? take(name + ".bias", {out}) : nullptr});
  return linears_.back();
}

Layer Model::take_layer(const std::string& prefix) {
  const Config& c = config_;
  return {
      .attention_norm = take(prefix + "input_layernorm.weight", {c.hidden_size}),
      .mlp_norm = take(prefix + "post_attention_layernorm.weight", {c.hidden_size}),
      .q_norm = c.qk_norm ? take(prefix + "self_attn.q_norm.weight", {c.head_dim}) : nullptr,
      .k_norm = c.qk_norm ? take(prefix + "self_attn.k_norm.weight", {c.head_dim}) : nullptr,
      .q = take_linear(prefix + "self_attn.q_proj", c.heads * c.head_dim, c.hidden_size, c.qkv_bias),
      .k = take_linear(prefix + "self_attn.k_proj", c.kv_heads * c.head_dim, c.hidden_size, c.qkv_bias),
      .v = take_linear(prefix + "self_attn.v_proj", c.kv_heads * c.head_dim, c.hidden_size, c.qkv_bias),
      .o = take_linear(prefix + "self_attn.o_proj", c.hidden_size, c.heads * c.head_dim, c.output_bias),
      .gate = take_linear(prefix + "mlp.gate_proj", c.intermediate_size, c.hidden_size, c.mlp_bias),
      .up = take_linear(prefix + "mlp.up_proj", c.intermediate_size, c.hidden_size, c.mlp_bias),
      .down = take_linear(prefix + "mlp.down_proj", c.hidden_size, c.intermediate_size, c.mlp_bias),
  };
}

void Model::take_all() {
  embedding_ = take("model.embed_tokens.weight", {config_.vocab_size, config_.hidden_size});
  for (std::int64_t i = 0; i < config_.layers; ++i) layers_.push_back(take_layer(fmt::format("model.layers.{}.", i)));
  final_norm_ = take("model.norm.weight", {config_.hidden_size});

  // Like transformers, do not tie a stored head that differs from the embedding.
  const auto stored = parameters_.find("lm_head.weight");
  if (config_.tied_embeddings && (stored == parameters_.end() || stored->second.value.equal(embedding_->value))) {
    linears_.push_back({"lm_head", linears_.size(), embedding_, nullptr});
    sources_["lm_head.weight"] = sources_["model.embed_tokens.weight"];
  } else {
    take_linear("lm_head", config_.vocab_size, config_.hidden_size, false);
  }
  for (const auto& [name, parameter] : parameters_) {
    if (!sources_.contains(name) && !name.ends_with("rotary_emb.inv_freq")) {
      throw BadInput("the weights hold {}, which this architecture and config.json do not use", name);
    }
  }
}

}  // namespace noria::model
