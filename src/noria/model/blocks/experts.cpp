#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>

#include <numeric>

#include "noria/model/blocks/block.h"
#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

// Each pair of a token and one of its experts is a visit. They are sorted by expert, so that each expert's rows lie
// together and meet its weights in one product.
struct Visits {
  // Each visit's token, and [tokens, chosen], each token's visits.
  Tensor tokens, of_tokens;
  // Where each expert's visits start, and where the last one's end.
  std::vector<int64_t> starts;

  Visits() = default;
  Visits(const Tensor& choices, int64_t experts) : starts(experts + 1) {
    const Tensor host = choices.cpu().contiguous();
    const std::span chosen(host.const_data_ptr<int64_t>(), host.numel());
    for (const int64_t expert : chosen) ++starts[expert + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> next = starts, token_of(chosen.size()), visit_of(chosen.size());
    for (int64_t i = 0; i < std::ssize(chosen); ++i) token_of[visit_of[i] = next[chosen[i]]++] = i / host.size(1);
    tokens = to_tensor(token_of, choices.device());
    of_tokens = to_tensor(visit_of, choices.device()).view(choices.sizes());
  }
};

// A router sends each token to a few of many gated MLPs, and weighs their outputs. Adapters cover neither.
class ExpertsBlock final : public Block {
 public:
  ExpertsBlock(const ExpertsSpec& spec, const std::string& name, Loader& loader)
      : spec_(spec), hidden_(loader.config().hidden_size), route_(loader.route(spec.chosen)) {
    std::string router = name + "gate.weight";
    for (const char* other : {"router.weight", "router.layer.weight"}) {
      if (loader.has(name + other)) router = name + other;
    }
    router_.weight = loader.take(router, {spec.experts, hidden_});
    take_experts(name, loader);
    if (!spec.shared) return;
    shared_ = load_block(*spec.shared, name + "shared_expert.", loader);
    shared_gate_ = loader.linear(name + "shared_expert_gate", 1, hidden_);
  }

  Needs needs(const Kernels& kernels) const override {
    const int64_t width = spec_.chosen * spec_.expert.width;
    const Needs shared = shared_ ? shared_->needs(kernels) : Needs{0, 0, 0};
    return {2 * width + 2 * spec_.experts + shared.kept + (shared_ ? hidden_ : 0),
            2 * width + 2 * spec_.chosen * hidden_ + shared.passing + 2 * hidden_,
            (3 * width + spec_.experts) * hidden_ + shared.multiplies};
  }

  bool ends_in_linear() const override { return false; }

  std::unique_ptr<Tape> forward(const Context& context, const Tensor& x, const Outlet& outlet) const override {
    return std::make_unique<Run>(*this, context, x, outlet.out);
  }

 private:
  // Checkpoints have three matrices for each expert, or two tensors that hold them all.
  void take_experts(const std::string& name, Loader& loader) {
    const int64_t count = spec_.experts, width = spec_.expert.width;
    const bool granite = loader.has(name + "input_linear.weight");
    if (granite || loader.has(name + "experts.gate_up_proj")) {
      const Parameter* gate_up =
          loader.take(name + (granite ? "input_linear.weight" : "experts.gate_up_proj"), {count, 2 * width, hidden_});
      const Parameter* down =
          loader.take(name + (granite ? "output_linear.weight" : "experts.down_proj"), {count, hidden_, width});
      for (int64_t i = 0; i < count; ++i) {
        gates_.push_back({gate_up, 2 * i * width, width});
        ups_.push_back({gate_up, (2 * i + 1) * width, width});
        downs_.push_back({down, i * hidden_, hidden_});
      }
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      const auto own = [&](const char* layer, int64_t out, int64_t in) {
        return ExpertWeight{loader.take(fmt::format("{}experts.{}.{}.weight", name, i, layer), {out, in}), 0, out};
      };
      gates_.push_back(own("gate_proj", width, hidden_));
      ups_.push_back(own("up_proj", width, hidden_));
      downs_.push_back(own("down_proj", hidden_, width));
    }
  }

  class Run final : public Tape {
   public:
    Run(const ExpertsBlock& block, const Context& c, const Tensor& x, const Tensor& out)
        : b_(block),
          c_(c),
          logits_(c.arena.take({c.rows.count, block.spec_.experts}, at::kFloat)),
          gate_(for_visits(block.spec_.expert.width)),
          up_(for_visits(block.spec_.expert.width)) {
      route(x);
      if (b_.shared_) {
        shared_out_ = c.take(b_.hidden_), shared_weight_ = c.arena.take({c.rows.count, 1}, at::kFloat);
        shared_ = b_.shared_->forward(c, x, {shared_out_});
        c.kernels.linear(x, {{b_.shared_gate_, shared_weight_}}, c.rows.adapters);
        shared_weight_.sigmoid_();
      }
      const Arena::Scope passing(c.arena);
      const Tensor rows = visiting(x);
      c.kernels.grouped_linear(rows, visits_.starts, {{b_.gates_, gate_}, {b_.ups_, up_}});
      if (!out.defined()) return;
      c.kernels.grouped_linear(product(), visits_.starts, {{b_.downs_, rows}});
      c.kernels.sum_rows(rows, visits_.of_tokens, weights_, out);
      if (shared_) out.addcmul_(shared_out_, shared_weight_);
    }

    // A visit's weight is a factor of all its gradients, so it waits for the sum, or joins a weight gradient's input.
    void backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x) override {
      const Kernels& kernels = c_.kernels;
      const bool trained = b_.router_.weight->grad.defined();
      const Tensor d_rows = visiting(d_out), products = product(), d_products = for_visits(products.size(1));
      kernels.grouped_linear_backward(visits_.starts, {{b_.downs_, d_rows}}, d_products);
      const Tensor d_weights = kernels.dot_rows(products, d_products).take(visits_.of_tokens);
      kernels.glu_backward(b_.spec_.expert.activation, gate_, up_, d_products);
      if (trained) {
        const Tensor weights =
            weights_.new_empty({d_rows.size(0), 1}).index_copy_(0, visits_.of_tokens.view(-1), weights_.view({-1, 1}));
        kernels.grouped_gradients(products.mul_(weights), visits_.starts, {{b_.downs_, d_rows}});
        kernels.grouped_gradients(visiting(x).mul_(weights), visits_.starts, {{b_.gates_, gate_}, {b_.ups_, up_}});
      }
      kernels.grouped_linear_backward(visits_.starts, {{b_.gates_, gate_}, {b_.ups_, up_}}, d_rows);
      kernels.sum_rows(d_rows, visits_.of_tokens, weights_, d_x);

      const Tensor d_part = c_.take(b_.hidden_);
      kernels.linear_backward(x, {{b_.router_, d_logits(d_weights).to(c_.type)}}, {}, {}, d_part);
      d_x.add_(d_part);
      if (!shared_) return;
      const Tensor d_gate = kernels.dot_rows(d_out, shared_out_).unsqueeze(1) * shared_weight_ * (1 - shared_weight_);
      kernels.linear_backward(x, {{b_.shared_gate_, d_gate.to(c_.type)}}, c_.rows.adapters, {}, d_part);
      d_x.add_(d_part);
      shared_->backward(x, shared_out_.copy_(d_out).mul_(shared_weight_), d_part);
      d_x.add_(d_part);
    }

   private:
    Tensor for_visits(int64_t width) const { return c_.arena.take({c_.rows.count * b_.spec_.chosen, width}, c_.type); }

    Tensor visiting(const Tensor& x) const {
      Tensor rows = for_visits(b_.hidden_);
      c_.kernels.copy_rows(x, visits_.tokens, rows, {});
      return rows;
    }

    Tensor product() const {
      Tensor out = for_visits(gate_.size(1));
      c_.kernels.glu(b_.spec_.expert.activation, gate_, up_, out);
      return out;
    }

    // A token whose route is known goes where it went when it was sampled, so a near tie cannot move its logprob.
    void route(const Tensor& x) {
      const ExpertsSpec& spec = b_.spec_;
      c_.kernels.linear(x, {{b_.router_, logits_}}, {});
      choices_ = std::get<1>(logits_.topk(spec.chosen));
      if (c_.rows.routes.defined()) {
        const Tensor known = c_.rows.routes.narrow(1, b_.route_, spec.chosen).to(at::kLong);
        choices_ = at::where(((known >= 0) & (known < spec.experts)).all(1, true), known, choices_);
      }
      if (c_.cache != nullptr) {
        c_.cache->routes().narrow(1, b_.route_, spec.chosen).index_copy_(0, c_.rows.slots, choices_.to(at::kShort));
      }
      weights_ = spec.normalized ? logits_.gather(1, choices_).softmax(1) : logits_.softmax(1).gather(1, choices_);
      visits_ = Visits(choices_, spec.experts);
    }

    Tensor d_logits(const Tensor& d_weights) const {
      const Tensor along = weights_ * d_weights, total = along.sum(1, true);
      if (!b_.spec_.normalized) return (logits_.softmax(1) * -total).scatter_add_(1, choices_, along);
      return logits_.zero_().scatter_add_(1, choices_, along - weights_ * total);
    }

    const ExpertsBlock& b_;
    Context c_;
    Tensor logits_, gate_, up_;
    // Both are [tokens, chosen].
    Tensor choices_, weights_;
    Visits visits_;
    std::unique_ptr<Tape> shared_;
    Tensor shared_out_, shared_weight_;
  };

  ExpertsSpec spec_;
  std::int64_t hidden_;
  // Its first place in a token's route.
  std::int64_t route_;
  Linear router_;
  std::vector<ExpertWeight> gates_, ups_, downs_;
  std::unique_ptr<Block> shared_;
  Linear shared_gate_;
};

}  // namespace

std::unique_ptr<Block> load_block(const ExpertsSpec& spec, const std::string& name, Loader& loader) {
  return std::make_unique<ExpertsBlock>(spec, name, loader);
}

}  // namespace noria::model
