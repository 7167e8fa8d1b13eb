#include "noria/model/pass.h"

#include <ATen/ops/add.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>

namespace noria::model {
namespace {

using at::Tensor;

// The unit of checkpointing.
constexpr std::size_t kLayerSteps = 2;

Tensor first_rows(const Tensor& x, std::int64_t count) { return x.size(0) == count ? x : x.narrow(0, 0, count); }

}  // namespace

Pass::Pass(const Model& model, PassInputs inputs, Arena& arena)
    : model_(model),
      kernels_(model.kernels()),
      in_(std::move(inputs)),
      arena_(arena),
      scope_(arena),
      normed_(new_hidden()),
      records_(model.steps().size()) {}

std::int64_t Pass::token_bytes(const Model& model, Keep keep) {
  const std::int64_t hidden = model.config().hidden_size;
  std::int64_t passing = 0;
  std::vector<std::int64_t> layers(model.config().layers.size());
  for (std::size_t i = 0; const Step& step : model.steps()) {
    const Block::Needs needs = step.block->needs(model.kernels());
    passing = std::max(passing, needs.passing);
    layers[i++ / kLayerSteps] +=
        needs.kept + hidden * (1 + (model.kernels().keeps_linear_inputs() ? 1 : 0) + (step.post_norm ? 1 : 0));
  }
  const std::int64_t kept = keep == Keep::kActivations
                                ? c10::sum_integers(layers)
                                : std::ranges::max(layers) + (keep == Keep::kInputs ? std::ssize(layers) * hidden : 0);
  return (5 * hidden + passing + kept) * model.activation_bytes();
}

// Tokens no longer meet in the last block, so it computes the outputs alone.
bool Pass::selects_outputs(std::size_t step) const { return step + 1 == records_.size() && in_.outputs; }

Context Pass::context(std::size_t step) const {
  return {kernels_, arena_, in_, cache_, selects_outputs(step) ? *in_.outputs : in_.all, model_.compute_type()};
}

Tensor Pass::new_hidden() const {
  return arena_.take({in_.all.count, model_.config().hidden_size}, model_.compute_type());
}

Tensor Pass::room_for_norm(std::size_t step, bool taped) const {
  return first_rows(taped && kernels_.keeps_linear_inputs() ? new_hidden() : normed_, context(step).rows.count);
}

// Gives a step its input and that input's norm.
void Pass::start(std::size_t step, const Tensor& input, bool taped) {
  Record& record = records_[step];
  record.input = selects_outputs(step) ? input.index_select(0, in_.output_places) : input;
  record.normed = room_for_norm(step, taped);
  if (record.input.size(0) == 0) return;
  kernels_.rms_norm(record.input, norm_of(model_.config(), *model_.steps()[step].norm, record.normed));
}

// Without `out`, it only makes the tape.
void Pass::run(std::size_t step, const Tensor& out, bool taped, bool starts_next) {
  const Config& config = model_.config();
  const Step& own = model_.steps()[step];
  const Context c = context(step);
  if (c.rows.count == 0) return;
  Record& record = records_[step];
  const bool fuses = own.block->ends_in_linear() && own.post_norm == nullptr && config.residual_scale == 1;
  const bool fuses_norm = fuses && starts_next && !selects_outputs(step + 1);
  std::optional<Kernels::Norm> next;
  if (fuses_norm) {
    records_[step + 1] = {out, room_for_norm(step + 1, taped), {}, nullptr};
    next.emplace(norm_of(config, *model_.steps()[step + 1].norm, records_[step + 1].normed));
  }
  {
    std::optional<Arena::Scope> untaped;
    if (!taped) untaped.emplace(arena_);
    const Tensor result = own.post_norm != nullptr ? c.take(config.hidden_size) : out;
    auto tape =
        own.block->forward(c, record.normed, {result, fuses ? record.input : Tensor(), next ? &*next : nullptr});
    if (taped) record.tape = std::move(tape), record.result = result;
    if (!fuses && out.defined()) {
      if (own.post_norm != nullptr) kernels_.rms_norm(result, norm_of(config, *own.post_norm, out));
      Tensor sum = out;
      at::add_out(sum, record.input, out, config.residual_scale);
    }
  }
  if (starts_next && !fuses_norm) start(step + 1, out, taped);
}

Tensor Pass::serve(const Cache& cache) {
  cache_ = &cache;
  // The last block may skip a token, whose slot must not keep an earlier token's route.
  if (in_.outputs && cache.routes().numel() > 0) cache.routes().index_fill_(0, in_.all.slots, -1);
  return forward(Keep::kNothing);
}

Tensor Pass::forward(Keep keep) {
  const bool taped = keep == Keep::kActivations;
  const std::array<Tensor, kLayerSteps> reused{taped ? Tensor() : new_hidden(), new_hidden()};
  Tensor hidden = reused.back().copy_(model_.embedding().value.index_select(0, in_.tokens));
  if (model_.embedding_scale() != 1) hidden.mul_(model_.embedding_scale());
  start(0, hidden, taped);
  for (std::size_t step = 0; step < records_.size(); ++step) {
    const bool stays = taped || (keep == Keep::kInputs && (step + 1) % kLayerSteps == 0);
    hidden = first_rows(stays ? new_hidden() : reused[step % kLayerSteps], context(step).rows.count);
    run(step, hidden, taped, step + 1 < records_.size());
  }
  return hidden;
}

// Turns the gradient of a step's output into that of its input.
void Pass::derive(std::size_t step, const Tensor& d_hidden) {
  const Config& config = model_.config();
  const Step& own = model_.steps()[step];
  const Record record = std::move(records_[step]);
  const Arena::Scope passing(arena_);
  const Context c = context(step);
  Tensor d_result = d_hidden;
  if (own.post_norm != nullptr || config.residual_scale != 1) {
    d_result = c.take(config.hidden_size).copy_(d_hidden).mul_(config.residual_scale);
    if (own.post_norm != nullptr) {
      kernels_.rms_norm_backward(record.result, norm_of(config, *own.post_norm, d_result), d_result);
    }
  }
  if (!kernels_.keeps_linear_inputs()) kernels_.rms_norm(record.input, norm_of(config, *own.norm, record.normed));
  const Tensor d_normed = c.take(config.hidden_size);
  record.tape->backward(record.normed, d_result, d_normed);
  kernels_.rms_norm_backward(record.input, norm_of(config, *own.norm, d_normed), d_hidden);
}

Seconds Pass::backward(const Tensor& d_outputs) {
  const Tensor d_hidden = in_.outputs ? new_hidden() : d_outputs;
  Seconds recomputing{};
  for (std::size_t end = records_.size(); end > 0; end -= kLayerSteps) {
    const std::size_t mixer = end - kLayerSteps, feed_forward = end - 1;
    const Arena::Scope layer(arena_);
    if (!records_[mixer].tape) {
      const Stopwatch again;
      start(mixer, records_[mixer].input, true);
      run(mixer, new_hidden(), true, true);
      run(feed_forward, {}, true, false);
      recomputing += Seconds(again.seconds());
    }
    derive(feed_forward, selects_outputs(feed_forward) ? d_outputs : d_hidden);
    if (selects_outputs(feed_forward)) d_hidden.zero_().index_copy_(0, in_.output_places, d_outputs);
    derive(mixer, d_hidden);
  }
  if (const Tensor& grad = model_.embedding().grad; grad.defined()) {
    if (const auto& pad = model_.config().pad_token) d_hidden.masked_fill_(in_.tokens.eq(*pad).unsqueeze(1), 0);
    grad.index_add_(0, in_.tokens, d_hidden.to(at::kFloat), model_.embedding_scale());
  }
  return recomputing;
}

}  // namespace noria::model
