#include "noria/model/model.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "noria/base/error.h"
#include "noria/model/arena.h"
#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/trust.h"
#include "noria/model/tensors.h"
#include "noria/weights/checkpoint.h"

namespace noria::model {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kNeighbours{
    {{"k_proj.weight", "q_proj.weight"}, {"v_proj.weight", "q_proj.weight"}, {"up_proj.weight", "gate_proj.weight"}}};

}  // namespace

at::Device usable_device(const std::string& name) {
  try {
    return at::empty({1}, at::Device(name)).device();
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    throw BadInput("device \"{}\" is not usable: {}", name, cause.substr(0, cause.find('\n')));
  }
}

Model::Model(const std::filesystem::path& folder, const ModelOptions& options)
    : config_(read_config(folder)), device_(usable_device(options.device)) {
  const Checkpoint checkpoint = Checkpoint::open(folder);
  try {
    choose_arithmetic(checkpoint, options);
    load(checkpoint);
    take_all();
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", folder.string(), error.what());
  }
  rope_frequencies_ = to_tensor(config_.rope_frequencies, device_);
}

HeadShape Model::head_shape() const {
  return {config_.heads, config_.kv_heads, config_.head_dim, at::dtype(compute_type_).device(device_)};
}

void Model::choose_arithmetic(const Checkpoint& checkpoint, const ModelOptions& options) {
  const bool stored_so = std::ranges::all_of(
      checkpoint.tensors(), [](const TensorView& view) { return view.shape.size() < 2 || view.dtype == Dtype::kBF16; });
  if (device_.is_cpu() && options.cpu_kernels == CpuKernels::kVector) {
    if (options.bf16 == true && !stored_so) throw BadInput("bf16 on a CPU needs weights that are stored as BF16");
    kernels_ = &vector_kernels(options.bf16 == true);
    return;
  }
  const bool emulated = options.cpu_kernels == CpuKernels::kEmulated;
  if (options.bf16.value_or(device_.is_cpu() ? emulated : stored_so || cuda::has_bf16(device_))) {
    compute_type_ = at::kBFloat16;
    if (device_.is_cuda() || emulated) fused_ = trusted_kernels(objections_to_kernels(config_, device_));
  } else if (!device_.is_cpu()) {
    spdlog::warn("in fp32 nothing is fused on {}, and attention is many times slower than in bf16", device_.str());
  }
  kernels_ = portable_ = fused_ ? fused_.get() : &portable_kernels();
}

void Model::load(const Checkpoint& checkpoint) {
  Arena memory(device_);
  const auto type_of = [&](const TensorView& view) {
    return compute_type_ == at::kBFloat16 ? compute_type_ : scalar_type(view);
  };
  // Weights that read the same input follow each other, so that they are also one matrix.
  std::map<std::string, std::vector<const TensorView*>> neighbours;
  for (const TensorView& view : checkpoint.tensors()) {
    std::string first = view.name;
    for (const auto& [own, leader] : kNeighbours) {
      if (first.ends_with(own)) first.replace(first.size() - own.size(), own.size(), leader);
    }
    neighbours[fmt::format("{} {}", first, dtype_name(view.dtype))].push_back(&view);
  }
  for (auto& [first, views] : neighbours) {
    std::ranges::sort(views, {}, [](const TensorView* view) {
      return std::pair(!view->name.ends_with("q_proj.weight"), view->name);
    });
    std::vector<std::int64_t> sizes;
    for (const TensorView* view : views) sizes.push_back(c10::multiply_integers(view->shape));
    const auto parts = memory.take({c10::sum_integers(sizes)}, type_of(*views.front())).split_with_sizes(sizes);
    for (std::size_t i = 0; i < views.size(); ++i) {
      Parameter& parameter = parameters_[views[i]->name];
      parameter.value = parts[i].view(views[i]->shape);
      if (scalar_type(*views[i]) == parameter.value.scalar_type()) {
        copy_in(views[i]->data, parameter.value);
      } else {
        parameter.value.copy_(parameter.exact = to_tensor(*views[i], at::kCPU));
      }
    }
  }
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

const Linear& Model::add_linear(const std::string& name, const Parameter* weight, const Parameter* bias) {
  const std::int64_t offset =
      linears_.empty() ? 0 : linears_.back().factor_offset + c10::sum_integers(linears_.back().weight->value.sizes());
  return linears_.emplace_back(Linear{name, linears_.size(), weight, bias, offset});
}

Linear Model::take_linear(const std::string& name, std::int64_t out, std::int64_t in, bool bias) {
  const Parameter* weight = take(name + ".weight", {out, in});
  return add_linear(name, weight, bias ? take(name + ".bias", {out}) : nullptr);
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
  const auto head = parameters_.find("lm_head.weight");
  if (config_.tied_embeddings &&
      (head == parameters_.end() || head->second.stored().cpu().equal(embedding_->stored().cpu()))) {
    add_linear("lm_head", embedding_, nullptr);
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
