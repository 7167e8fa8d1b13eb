#include "noria/model/model.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>

#include "noria/base/error.h"
#include "noria/model/arena.h"
#include "noria/model/blocks/block.h"
#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/trust.h"
#include "noria/model/tensors.h"
#include "noria/weights/checkpoint.h"

namespace noria::model {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kNeighbours{
    {{"k_proj.weight", "q_proj.weight"}, {"v_proj.weight", "q_proj.weight"}, {"up_proj.weight", "gate_proj.weight"}}};

std::vector<Step> load_steps(Loader& loader) {
  std::vector<Step> steps;
  for (std::size_t i = 0; const LayerSpec& layer : loader.config().layers) {
    const std::string prefix = fmt::format("layers.{}.", i++);
    const auto norm = [&](const std::string& name) {
      return name.empty() ? nullptr : loader.take(prefix + name + ".weight", {loader.config().hidden_size});
    };
    for (const StepSpec* step : {&layer.mixer, &layer.feed_forward}) {
      const auto load = [&](const auto& spec) { return load_block(spec, prefix + step->name + ".", loader); };
      steps.push_back({norm(step->norm), norm(step->post_norm), std::visit(load, step->block)});
    }
  }
  return steps;
}

}  // namespace

std::vector<std::string> linear_names(const Config& config) {
  Loader loader(config, nullptr, {});
  load_steps(loader);
  std::vector<std::string> names;
  for (const Linear& linear : std::move(loader).finish(nullptr).linears) names.push_back(linear.name);
  return names;
}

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
    assemble();
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", folder.string(), error.what());
  }
}

void Model::assemble() {
  Loader loader(config_, &parameters_, at::dtype(compute_type_).device(device_));
  embedding_ = loader.take("embed_tokens.weight", {config_.vocab_size, config_.hidden_size});
  steps_ = load_steps(loader);
  final_norm_ = loader.take("norm.weight", {config_.hidden_size});
  inventory_ = std::move(loader).finish(embedding_);
  for (const Rope& rope : inventory_.ropes) rope_frequencies_.push_back(to_tensor(rope.frequencies, device_));
}

double Model::embedding_scale() const {
  const auto scale = static_cast<float>(config_.embedding_scale);
  return compute_type_ == at::kBFloat16 ? static_cast<float>(at::BFloat16(scale)) : scale;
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
    const std::optional<DenseShape> dense = dense_shape(config_);
    if (dense && (device_.is_cuda() || emulated)) fused_ = trusted_kernels(objections_to_kernels(*dense, device_));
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
  const auto found = inventory_.sources.find(name);
  return found == inventory_.sources.end() ? nullptr : found->second;
}

}  // namespace noria::model
