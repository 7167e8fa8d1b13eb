#include "noria/model/head.h"

namespace noria::model {

using at::Tensor;

Head::Head(const Model& model, Tensor hidden, std::vector<AdapterRange> adapters, Arena& arena)
    : model_(model),
      adapters_{std::move(adapters)},
      arena_(arena),
      scope_(arena),
      hidden_(std::move(hidden)),
      normed_(arena.take(hidden_.sizes(), model.compute_type())) {
  model.kernels().rms_norm(hidden_, norm_of(model.config(), model.final_norm(), normed_));
  // The output layer is linear, and its input is much smaller than its output.
  if (model.config().logit_scale != 1) normed_.mul_(model.config().logit_scale);
}

Tensor Head::logits() const {
  Tensor logits = arena_.take({hidden_.size(0), model_.config().vocab_size}, at::kFloat);
  write_logits(logits);
  return logits;
}

void Head::write_uncapped(const Tensor& out) const {
  model_.kernels().linear(normed_, {{model_.head(), out}}, adapters_);
}

void Head::write_logits(const Tensor& out) const {
  write_uncapped(out);
  if (const auto& cap = model_.config().logit_cap) out.div_(*cap).tanh_().mul_(*cap);
}

Tensor Head::backward(const Tensor& d_logits) const {
  const Config& config = model_.config();
  if (config.logit_cap) {
    const Arena::Scope passing(arena_);
    const Tensor slope = arena_.take(d_logits.sizes(), at::kFloat);
    write_uncapped(slope);
    d_logits.mul_(slope.div_(*config.logit_cap).tanh_().square_().neg_().add_(1));
  }
  Tensor d_rows = arena_.take(hidden_.sizes(), model_.compute_type());
  model_.kernels().linear_backward(normed_, {{model_.head(), d_logits}}, adapters_, {}, d_rows);
  if (config.logit_scale != 1) d_rows.mul_(config.logit_scale);
  model_.kernels().rms_norm_backward(hidden_, norm_of(config, model_.final_norm(), d_rows), d_rows);
  return d_rows;
}

}  // namespace noria::model
