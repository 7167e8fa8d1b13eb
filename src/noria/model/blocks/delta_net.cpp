#include <ATen/TensorOperators.h>
#include <ATen/ops/softplus.h>

#include "noria/model/blocks/block.h"

namespace noria::model {
namespace {

using at::Tensor;

// Gated DeltaNet: a short convolution, the delta rule, and a gated norm of each head. It has a state and no keys.
class DeltaNetBlock final : public Block {
 public:
  DeltaNetBlock(const DeltaNetSpec& spec, const std::string& name, Loader& loader)
      : spec_(spec),
        config_(loader.config()),
        values_(spec.value_heads * spec.value_dim),
        out_(loader.linear(name + "out_proj", config_.hidden_size, values_)),
        qkv_(loader.linear(name + "in_proj_qkv", spec.width(), config_.hidden_size)),
        z_(loader.linear(name + "in_proj_z", values_, config_.hidden_size)),
        b_(loader.linear(name + "in_proj_b", spec.value_heads, config_.hidden_size)),
        a_(loader.linear(name + "in_proj_a", spec.value_heads, config_.hidden_size)),
        filter_(loader.take(name + "conv1d.weight", {spec.width(), 1, spec.taps})),
        log_rate_(loader.take(name + "A_log", {spec.value_heads})),
        step_bias_(loader.take(name + "dt_bias", {spec.value_heads})),
        norm_(loader.take(name + "norm.weight", {spec.value_dim})),
        state_(loader.state(spec)) {}

  Needs needs(const Kernels& /*kernels*/) const override {
    const std::int64_t projected = spec_.width() + 2 * values_ + 2 * spec_.value_heads;
    return {projected + 4 * spec_.value_heads, 2 * spec_.width() + 3 * values_,
            projected * config_.hidden_size + 4 * values_ * spec_.key_dim};
  }

  std::unique_ptr<Tape> forward(const Context& context, const Tensor& x, const Outlet& outlet) const override {
    return std::make_unique<Run>(*this, context, x, outlet);
  }

 private:
  class Run final : public Tape {
   public:
    Run(const DeltaNetBlock& block, const Context& c, const Tensor& x, const Outlet& outlet)
        : d_(block),
          c_(c),
          plan_(*c.in.recurrence),
          table_(c.arena.take({c.rows.count + 1 + plan_.loaded.size(0), block.spec_.width()}, c.type)),
          z_(heads()),
          read_(heads()),
          a_(c.arena.take({c.rows.count, block.spec_.value_heads}, at::kFloat)),
          b_(c.arena.take(a_.sizes(), at::kFloat)) {
      const Arena::Scope passing(c.arena);
      const std::int64_t rows = c.rows.count;
      in_kept_ = c.kernels.linear(x, {{d_.qkv_, table_.narrow(0, 0, rows)}, {d_.z_, z_}, {d_.b_, b_}, {d_.a_, a_}},
                                  c.rows.adapters);
      table_[rows].zero_();
      if (c.cache != nullptr) {
        const Tensor& recent = c.cache->recent_inputs(d_.state_);
        c.kernels.copy_rows(recent, plan_.loaded, table_.slice(0, rows + 1), {});
        c.kernels.copy_rows(table_, plan_.saved, recent, plan_.saved_to);
      }
      a_.add_(d_.step_bias_->value);
      log_decay_ = at::softplus(a_).mul_(rate());
      c.kernels.delta_rule(rule(), c.cache ? c.cache->states(d_.state_) : Tensor(), read_);
      if (outlet.out.defined()) out_kept_ = outlet.write(c, gated(normed()), d_.out_);
    }

    void backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x) override {
      const Kernels& kernels = c_.kernels;
      // It becomes the gradient of the norm's output, and then of its input.
      const Tensor d_read = normed(), d_gated = heads();
      kernels.linear_backward(gated(d_read), {{d_.out_, d_out}}, c_.rows.adapters, out_kept_, d_gated);
      kernels.glu_backward(Activation::kSilu, z_, d_read, d_gated);
      kernels.rms_norm_backward(read_, {*d_.norm_, d_.config_.norm_epsilon, d_read}, d_read);

      const DeltaInputs d{c_.take(d_.spec_.width()), a_.new_empty(a_.sizes()), a_.new_empty(a_.sizes())};
      {
        const Arena::Scope convolved(c_.arena);
        kernels.delta_rule_backward(rule(), d_read, d);
      }
      const Tensor d_table = c_.arena.take(table_.sizes(), c_.type);
      kernels.convolve_backward(table_, plan_.taps, *d_.filter_, d.mixed, d_table);
      const Tensor d_a = d.log_decay * rate() * a_.sigmoid();
      if (d_.log_rate_->grad.defined()) {
        d_.log_rate_->grad.add_((d.log_decay * log_decay_).sum(0));
        d_.step_bias_->grad.add_(d_a.sum(0));
      }
      kernels.linear_backward(x,
                              {{d_.qkv_, d_table.narrow(0, 0, c_.rows.count)},
                               {d_.z_, z_},
                               {d_.b_, d.strength.to(c_.type)},
                               {d_.a_, d_a.to(c_.type)}},
                              c_.rows.adapters, in_kept_, d_x);
    }

   private:
    Tensor heads() const { return c_.take(d_.spec_.value_heads, d_.spec_.value_dim); }
    Tensor rate() const { return -d_.log_rate_->value.to(at::kFloat).exp(); }

    DeltaRule rule() const {
      const Tensor mixed = c_.take(d_.spec_.width());
      c_.kernels.convolve(table_, plan_.taps, *d_.filter_, mixed);
      return {d_.spec_, plan_.trees, {mixed, log_decay_, b_}};
    }

    // Unlike the model's other norms, it has no offset.
    Tensor normed() const {
      Tensor out = heads();
      c_.kernels.rms_norm(read_, {*d_.norm_, d_.config_.norm_epsilon, out});
      return out;
    }

    Tensor gated(const Tensor& normed) const {
      Tensor out = heads();
      c_.kernels.glu(Activation::kSilu, z_, normed, out);
      return out;
    }

    const DeltaNetBlock& d_;
    Context c_;
    const Recurrence& plan_;
    // The convolution's inputs, as Taps lays them out.
    Tensor table_;
    Tensor z_, read_, a_, b_, log_decay_;
    Kept in_kept_, out_kept_;
  };

  DeltaNetSpec spec_;
  const Config& config_;
  std::int64_t values_;
  Linear out_, qkv_, z_, b_, a_;
  const Parameter *filter_, *log_rate_, *step_bias_, *norm_;
  std::int64_t state_;
};

}  // namespace

std::unique_ptr<Block> load_block(const DeltaNetSpec& spec, const std::string& name, Loader& loader) {
  return std::make_unique<DeltaNetBlock>(spec, name, loader);
}

}  // namespace noria::model
