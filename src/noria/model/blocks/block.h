#pragma once

#include <memory>

#include "noria/model/cache.h"
#include "noria/model/kernels.h"
#include "noria/model/loader.h"
#include "noria/model/pass_inputs.h"

namespace noria::model {

// What a block sees of its pass. All of it outlives the block's backward pass.
struct Context {
  const Kernels& kernels;
  Arena& arena;
  const PassInputs& in;
  // Null in training.
  const Cache* cache;
  // The rows that the block computes: every token, or in the model's last block the outputs alone.
  const Rows& rows;
  at::ScalarType type;

  at::Tensor take(std::int64_t width) const { return arena.take({rows.count, width}, type); }
  at::Tensor take(std::int64_t heads, std::int64_t dim) const { return arena.take({rows.count, heads, dim}, type); }
};

// Where a block's result goes.
struct Outlet {
  // Undefined if the block runs only for its backward pass.
  at::Tensor out;
  // Only for a block that ends in a linear layer, whose kernel then adds the residual and computes the next norm.
  at::Tensor residual{};
  const Kernels::Norm* next = nullptr;

  // Makes the result of that layer.
  Kept write(const Context& context, const at::Tensor& x, const Linear& layer) const {
    if (!out.defined()) return {};
    if (!residual.defined()) return context.kernels.linear(x, {{layer, out}}, context.rows.adapters);
    return context.kernels.add_linear(x, {layer, out}, context.rows.adapters, residual, next);
  }
};

// A part of a layer, from its normed input to what it adds to the hidden state. Each kind has one file, with its
// weights, its forward pass, its derivative and its needs.
class Block {
 public:
  // For each token.
  struct Needs {
    // Activations that a tape holds, and those that either pass takes for a moment.
    std::int64_t kept, passing;
    // In the forward pass, and for each key that the token meets there.
    std::int64_t multiplies, pair_multiplies = 0;
  };

  // What a forward pass leaves for its backward pass, in the arena's current scope.
  class Tape {
   public:
    virtual ~Tape() = default;
    // Once. Sets `d_x`, and adds to the gradients of the trained parameters.
    virtual void backward(const at::Tensor& x, const at::Tensor& d_out, const at::Tensor& d_x) = 0;
  };

  virtual ~Block() = default;
  virtual Needs needs(const Kernels& kernels) const = 0;
  virtual bool ends_in_linear() const { return true; }
  virtual std::unique_ptr<Tape> forward(const Context& context, const at::Tensor& x, const Outlet& outlet) const = 0;
};

// `name` is the block's module, with a final dot.
std::unique_ptr<Block> load_block(const AttentionSpec& spec, const std::string& name, Loader& loader);
std::unique_ptr<Block> load_block(const MlpSpec& spec, const std::string& name, Loader& loader);
std::unique_ptr<Block> load_block(const ExpertsSpec& spec, const std::string& name, Loader& loader);
std::unique_ptr<Block> load_block(const DeltaNetSpec& spec, const std::string& name, Loader& loader);

}  // namespace noria::model
