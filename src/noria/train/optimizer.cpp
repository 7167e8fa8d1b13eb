#include "noria/train/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "noria/base/error.h"
#include "noria/model/tensors.h"

namespace noria::train {

Optimizer::Optimizer(Trainables trainables, run::OptimizerOptions options, Ranks& ranks)
    : trainables_(std::move(trainables)),
      options_(std::move(options)),
      guard_(options_, trainables_.largest_value),
      ranks_(ranks) {
  for (const Trained& tensor : trainables_.tensors) {
    for (auto* moments : {&means_, &squares_}) {
      moments->push_back(tensor.value.defined() ? at::zeros_like(tensor.value) : at::Tensor());
    }
  }
}

metrics::Record Optimizer::step() {
  // MicroBatch by row first: one fp32 sum over millions of squares loses the small ones.
  const double norm = std::sqrt(trainables_.gradient.norm(2, {-1}).square().sum().item<double>());
  guard_.check(steps_, norm, [this] { return largest_weight(); });

  const double rate = run::learning_rate_at(options_, steps_);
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

double Optimizer::largest_weight() const {
  at::Tensor own = at::full({}, 0, trainables_.gradient.options());
  for (const Trained& tensor : trainables_.tensors) {
    if (tensor.value.defined()) own = own.maximum(tensor.value.abs().max());
  }
  return std::ranges::max(ranks_.from_each({own.item<double>()})).front();
}

std::vector<Trained> Optimizer::parts() const {
  std::vector<Trained> parts = trainables_.tensors;
  for (std::size_t i = 0; i < means_.size(); ++i) {
    for (const auto& [suffix, moment] : {std::pair{".exp_avg", means_[i]}, {".exp_avg_sq", squares_[i]}}) {
      Trained& part = parts.emplace_back(trainables_.tensors[i]);
      part.name += suffix;
      part.value = moment;
    }
  }
  return parts;
}

run::LearnerState Optimizer::gather() const {
  const auto hosts = std::make_shared<std::vector<at::Tensor>>();
  run::LearnerState state{{}, hosts};
  for (const Trained& part : parts()) {
    const int owner = part.owner.value_or(0);
    if (!ranks_.leads() && owner != ranks_.rank()) continue;
    const at::Tensor host =
        owner == ranks_.rank() ? part.as_stored(part.value) : at::empty(part.stored_shape(), at::kFloat);
    ranks_.send(host, owner, 0);
    if (ranks_.leads()) state.tensors.push_back(model::to_view(part.name, hosts->emplace_back(host)));
  }
  return state;
}

void Optimizer::check(std::span<const TensorView> tensors) const {
  const std::vector<Trained> expected = parts();
  if (tensors.size() != expected.size()) {
    throw Corrupt("the checkpoint has {} tensors, and this trainer {}", tensors.size(), expected.size());
  }
  for (const Trained& part : expected) {
    const TensorView* stored = find_tensor(tensors, part.name);
    if (!stored || stored->shape != part.stored_shape()) {
      throw Corrupt("the checkpoint lacks {}, or has it in another shape", part.name);
    }
  }
}

void Optimizer::scatter(std::int64_t steps, std::span<const TensorView> tensors) {
  for (const Trained& part : parts()) {
    if (!ranks_.leads() && !part.value.defined()) continue;
    const at::Tensor host = ranks_.leads() ? model::to_tensor(*find_tensor(tensors, part.name), at::kCPU).to(at::kFloat)
                                           : at::empty(part.stored_shape(), at::kFloat);
    if (part.owner) {
      ranks_.send(host, 0, *part.owner);
    } else {
      ranks_.broadcast(host, 0);
    }
    if (part.value.defined()) part.value.copy_(part.transposed ? host.t() : host);
  }
  steps_ = ranks_.from_leader({steps}).at(0);
}

}  // namespace noria::train
