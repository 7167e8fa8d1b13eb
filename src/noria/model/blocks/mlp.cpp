#include "noria/model/blocks/block.h"

namespace noria::model {
namespace {

using at::Tensor;

// down(activation(gate(x)) * up(x))
class MlpBlock final : public Block {
 public:
  MlpBlock(const MlpSpec& spec, const std::string& name, Loader& loader)
      : spec_(spec),
        hidden_(loader.config().hidden_size),
        gate_(loader.linear(name + "gate_proj", spec.width, hidden_, spec.bias)),
        up_(loader.linear(name + "up_proj", spec.width, hidden_, spec.bias)),
        down_(loader.linear(name + "down_proj", hidden_, spec.width, spec.bias)) {}

  Needs needs(const Kernels& kernels) const override {
    return {(kernels.keeps_linear_inputs() ? 3 : 2) * spec_.width, 2 * spec_.width, 3 * spec_.width * hidden_};
  }

  std::unique_ptr<Tape> forward(const Context& context, const Tensor& x, const Outlet& outlet) const override {
    return std::make_unique<Run>(*this, context, x, outlet);
  }

 private:
  class Run final : public Tape {
   public:
    Run(const MlpBlock& block, const Context& c, const Tensor& x, const Outlet& outlet) : b_(block), c_(c) {
      const std::int64_t width = b_.spec_.width;
      const auto both = c.kernels.take_outputs(c.arena, c.rows.count, {width, width}, c.type);
      gate_ = both[0], up_ = both[1];
      if (c.kernels.keeps_linear_inputs()) kept_product_ = c.take(width);
      gate_up_kept_ = c.kernels.linear(x, {{b_.gate_, gate_}, {b_.up_, up_}}, c.rows.adapters);
      if (!outlet.out.defined() && !kept_product_.defined()) return;
      const Arena::Scope passing(c.arena);
      down_kept_ = outlet.write(c, product(kept_product_.defined() ? kept_product_ : c.take(width)), b_.down_);
    }

    void backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x) override {
      const Tensor input = kept_product_.defined() ? kept_product_ : product(c_.take(b_.spec_.width));
      const Tensor d_product = c_.take(b_.spec_.width);
      c_.kernels.linear_backward(input, {{b_.down_, d_out}}, c_.rows.adapters, down_kept_, d_product);
      c_.kernels.glu_backward(b_.spec_.activation, gate_, up_, d_product);
      c_.kernels.linear_backward(x, {{b_.gate_, gate_}, {b_.up_, up_}}, c_.rows.adapters, gate_up_kept_, d_x);
    }

   private:
    Tensor product(const Tensor& out) const {
      c_.kernels.glu(b_.spec_.activation, gate_, up_, out);
      return out;
    }

    const MlpBlock& b_;
    Context c_;
    Tensor gate_, up_, kept_product_;
    Kept gate_up_kept_, down_kept_;
  };

  MlpSpec spec_;
  std::int64_t hidden_;
  Linear gate_, up_, down_;
};

}  // namespace

std::unique_ptr<Block> load_block(const MlpSpec& spec, const std::string& name, Loader& loader) {
  return std::make_unique<MlpBlock>(spec, name, loader);
}

}  // namespace noria::model
