#include "noria/model/blocks/block.h"

namespace noria::model {
namespace {

using at::Tensor;

class MlpBlock final : public Block {
 public:
  MlpBlock(const MlpSpec& spec, const std::string& name, Loader& loader)
      : width_(spec.width),
        hidden_(loader.config().hidden_size),
        layers_{loader.linear(name + "gate_proj", width_, hidden_, spec.bias),
                loader.linear(name + "up_proj", width_, hidden_, spec.bias),
                loader.linear(name + "down_proj", hidden_, width_, spec.bias), spec.activation} {}

  Needs needs(const Kernels& kernels) const override {
    return {(kernels.keeps_linear_inputs() ? 3 : 2) * width_, 2 * width_, 3 * width_ * hidden_};
  }

  std::unique_ptr<Tape> forward(const Context& context, const Tensor& x, const Outlet& outlet) const override {
    return std::make_unique<Run>(*this, context, x, outlet);
  }

 private:
  class Run final : public Tape {
   public:
    Run(const MlpBlock& block, const Context& c, const Tensor& x, const Outlet& outlet) : b_(block), c_(c) {
      const auto both = c.kernels.take_outputs(c.arena, c.rows.count, {b_.width_, b_.width_}, c.type);
      tape_ = {both[0], both[1]};
      const bool keeps = c.kernels.keeps_linear_inputs();
      std::optional<Arena::Scope> passing;
      if (!keeps) passing.emplace(c.arena);
      if (keeps || outlet.out.defined()) tape_.product = c.take(b_.width_);
      c.kernels.gated_linear(x, b_.layers_, c.rows.adapters, tape_);
      tape_.down = outlet.write(c, tape_.product, b_.layers_.down);
      if (!keeps) tape_.product.reset();
    }

    void backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x) override {
      if (!tape_.product.defined()) {
        tape_.product = c_.take(b_.width_);
        c_.kernels.glu(b_.layers_.activation, tape_.gate, tape_.up, tape_.product);
      }
      c_.kernels.mlp_backward(x, b_.layers_, c_.rows.adapters, tape_, d_out, c_.take(b_.width_), d_x);
    }

   private:
    const MlpBlock& b_;
    Context c_;
    MlpTape tape_;
  };

  std::int64_t width_, hidden_;
  MlpLayers layers_;
};

}  // namespace

std::unique_ptr<Block> load_block(const MlpSpec& spec, const std::string& name, Loader& loader) {
  return std::make_unique<MlpBlock>(spec, name, loader);
}

}  // namespace noria::model
