#include "noria/train/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <numbers>

#include "noria/base/error.h"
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

Optimizer::Optimizer(Trainables trainables, OptimizerOptions options, Ranks& ranks)
    : trainables_(std::move(trainables)), options_(std::move(options)), ranks_(ranks) {
  for (const Trained& tensor : trainables_.tensors) {
    for (auto* moments : {&means_, &squares_}) {
      moments->push_back(tensor.value.defined() ? at::zeros_like(tensor.value) : at::Tensor());
    }
  }
}

metrics::Record Optimizer::step() {
  // Row by row first: one fp32 sum over millions of squares loses the small ones.
  const double norm = std::sqrt(trainables_.gradient.norm(2, {-1}).square().sum().item<double>());
  if (!std::isfinite(norm)) throw NotFinite("the gradient of step {} is not finite", steps_ + 1);

  const double rate = learning_rate_at(options_, steps_);
  const at::TensorOptions scalar = trainables_.gradient.options();
  std::optional<at::Tensor> divisor;
  if (options_.max_grad_norm > 0 && norm > options_.max_grad_norm) {
    divisor = at::full({}, (norm + 1e-6) / options_.max_grad_norm, scalar);
  }
  const at::Tensor count = at::full({}, ++steps_, scalar);
  for (const bool decays : {true, false}) {
    std::vector<at::Tensor> values, grads, means, squares;
    for (std::size_t i = 0; i < means_.size(); ++i) {
      const Trained& tensor = trainables_.tensors[i];
      if (!tensor.value.defined() || (tensor.value.dim() > 1) != decays) continue;
      values.push_back(tensor.value);
      grads.push_back(tensor.grad);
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

std::vector<Trained> Optimizer::parts(bool with_values) const {
  std::vector<Trained> parts = with_values ? trainables_.tensors : std::vector<Trained>();
  for (std::size_t i = 0; i < means_.size(); ++i) {
    for (const auto& [suffix, moment] : {std::pair{".exp_avg", means_[i]}, {".exp_avg_sq", squares_[i]}}) {
      Trained& part = parts.emplace_back(trainables_.tensors[i]);
      part.name += suffix;
      part.value = moment;
    }
  }
  return parts;
}

OptimizerState Optimizer::gather(bool with_values) const {
  OptimizerState state{steps_, {}};
  for (const Trained& part : parts(with_values)) {
    const int owner = part.owner.value_or(0);
    if (!ranks_.leads() && owner != ranks_.rank()) continue;
    const at::Tensor host =
        owner == ranks_.rank() ? part.as_stored(part.value) : at::empty(part.stored_shape(), at::kFloat);
    ranks_.send(host, owner, 0);
    if (ranks_.leads()) state.tensors.emplace_back(part.name, host);
  }
  return state;
}

void Optimizer::check(const Safetensors& file) const {
  const std::vector<Trained> expected = parts(true);
  if (file.tensors().size() != expected.size() || !file.metadata().contains("step")) {
    throw Corrupt("{} has {} tensors, and this trainer {}", file.origin(), file.tensors().size(), expected.size());
  }
  for (const Trained& part : expected) {
    const TensorView* stored = file.find(part.name);
    if (!stored || stored->shape != part.stored_shape()) {
      throw Corrupt("{} lacks {}, or has it in another shape", file.origin(), part.name);
    }
  }
}

void Optimizer::scatter(const Safetensors* file) {
  for (const Trained& part : parts(true)) {
    if (!file && !part.value.defined()) continue;
    const at::Tensor host = file ? model::to_tensor(*file->find(part.name), at::kCPU).to(at::kFloat)
                                 : at::empty(part.stored_shape(), at::kFloat);
    if (part.owner) {
      ranks_.send(host, 0, *part.owner);
    } else {
      ranks_.broadcast(host, 0);
    }
    if (part.value.defined()) part.value.copy_(part.transposed ? host.t() : host);
  }
  steps_ = ranks_.from_leader({file ? std::stoll(file->metadata().at("step")) : 0}).at(0);
}

void OptimizerState::write(const ByteSink& sink) const {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) views.push_back(model::to_view(name, tensor));
  write_safetensors(views, {{"format", "pt"}, {"noria_optimizer_version", "1"}, {"step", std::to_string(steps)}}, sink);
}

}  // namespace noria::train
