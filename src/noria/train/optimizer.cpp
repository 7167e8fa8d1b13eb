#include "noria/train/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <numbers>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/model/tensors.h"

namespace noria::train {

double learning_rate_at(const OptimizerOptions& options, std::int64_t steps) {
  const auto warmup = static_cast<double>(options.warmup_steps);
  const auto done = static_cast<double>(steps);
  if (done < warmup) return options.learning_rate * done / warmup;
  const double progress =
      std::min(1.0, (done - warmup) / std::max(1.0, static_cast<double>(options.max_steps) - warmup));
  if (options.lr_scheduler_type == "constant") return options.learning_rate;
  if (options.lr_scheduler_type == "linear") return options.learning_rate * (1 - progress);
  if (options.lr_scheduler_type == "cosine")
    return options.learning_rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
  throw BadInput("lr_scheduler_type \"{}\" is not constant, linear or cosine", options.lr_scheduler_type);
}

Optimizer::Optimizer(std::vector<Trained> trained, OptimizerOptions options)
    : trained_(std::move(trained)), options_(std::move(options)) {
  for (const Trained& tensor : trained_) {
    means_.push_back(at::zeros_like(tensor.value));
    squares_.push_back(at::zeros_like(tensor.value));
  }
}

void Optimizer::zero_grad() {
  for (const Trained& tensor : trained_) tensor.grad.zero_();
}

metrics::Record Optimizer::step() {
  std::vector<at::Tensor> squared_norms;
  squared_norms.reserve(trained_.size());
  // Row by row first: one fp32 sum over millions of squares loses the small ones.
  for (const Trained& tensor : trained_) squared_norms.push_back(tensor.grad.norm(2, {-1}).square().sum());
  const double norm = std::sqrt(at::stack(squared_norms).sum().item<double>());
  if (!std::isfinite(norm)) throw Error("the gradient of step {} is not finite", steps_ + 1);

  const double rate = learning_rate_at(options_, steps_);
  const at::TensorOptions scalar = trained_.front().value.options();
  std::optional<at::Tensor> divisor;
  if (options_.max_grad_norm > 0 && norm > options_.max_grad_norm) {
    divisor = at::full({}, (norm + 1e-6) / options_.max_grad_norm, scalar);
  }
  const at::Tensor count = at::full({}, ++steps_, scalar);
  for (const bool decays : {true, false}) {
    std::vector<at::Tensor> values, grads, means, squares;
    for (std::size_t i = 0; i < trained_.size(); ++i) {
      if ((trained_[i].value.dim() > 1) != decays) continue;
      values.push_back(trained_[i].value);
      grads.push_back(trained_[i].grad);
      means.push_back(means_[i]);
      squares.push_back(squares_[i]);
    }
    if (values.empty()) continue;
    at::_fused_adamw_(values, grads, means, squares, {}, std::vector(values.size(), count), rate, options_.adam_beta1,
                      options_.adam_beta2, decays ? options_.weight_decay : 0, options_.adam_epsilon,
                      /*amsgrad=*/false, /*maximize=*/false, divisor);
  }
  return {{"grad_norm", norm}, {"learning_rate", rate}};
}

std::vector<Trained> Optimizer::state(bool with_values) const {
  std::vector<Trained> tensors = with_values ? trained_ : std::vector<Trained>();
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    tensors.push_back({trained_[i].name + ".exp_avg", means_[i], {}, trained_[i].transposed});
    tensors.push_back({trained_[i].name + ".exp_avg_sq", squares_[i], {}, trained_[i].transposed});
  }
  return tensors;
}

void Optimizer::write(const ByteSink& sink, bool with_values) const {
  std::vector<at::Tensor> host;
  std::vector<TensorView> views;
  for (const Trained& tensor : state(with_values)) {
    views.push_back(model::to_view(tensor.name, host.emplace_back(tensor.as_stored(tensor.value))));
  }
  write_safetensors(views, {{"format", "pt"}, {"noria_optimizer_version", "1"}, {"step", std::to_string(steps_)}},
                    sink);
}

void Optimizer::save(const std::filesystem::path& path) const {
  write_file(path, [&](const ByteSink& sink) { write(sink, false); });
}

void Optimizer::restore(const Safetensors& file) {
  const std::vector<Trained> tensors = state(true);
  if (file.tensors().size() != tensors.size() || !file.metadata().contains("step")) {
    throw Corrupt("{} has {} tensors, and this trainer {}", file.origin(), file.tensors().size(), tensors.size());
  }
  for (const Trained& tensor : tensors) {
    const at::Tensor target = tensor.transposed ? tensor.value.t() : tensor.value;
    const TensorView* stored = file.find(tensor.name);
    if (!stored || stored->shape != target.sizes().vec()) {
      throw Corrupt("{} lacks {}, or has it in another shape", file.origin(), tensor.name);
    }
    target.copy_(model::to_tensor(*stored, at::kCPU));
  }
  steps_ = std::stoll(file.metadata().at("step"));
}

}  // namespace noria::train
