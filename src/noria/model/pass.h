#pragma once

#include <vector>

#include "noria/base/time.h"
#include "noria/model/blocks/block.h"
#include "noria/model/head.h"

namespace noria::model {

// One pass of the decoder over a layout: the same code trains and serves. It joins the blocks by their norms and
// residuals. The model and arena must outlive it. Results are the outputs' hidden states before the final norm, which
// belongs to Head, and are valid while the pass lives.
class Pass {
 public:
  // What a forward pass leaves for the backward pass: nothing, each layer's input, or each block's tape.
  enum class Keep { kNothing, kInputs, kActivations };

  Pass(const Model& model, PassInputs inputs, Arena& arena);

  // The memory that a pass takes for each token, backward pass included.
  static std::int64_t token_bytes(const Model& model, Keep keep);

  // A pass runs once: serve(), or forward() and then perhaps backward().
  // Serving writes what the tokens leave behind into their slots and cells of the cache.
  at::Tensor serve(const Cache& cache);

  at::Tensor forward(Keep keep);
  // Adds to the gradients of the trained parameters, and overwrites its argument. At most one adapter covers all rows.
  // Returns the host's time for computing layers again.
  Seconds backward(const at::Tensor& d_outputs);

 private:
  // Of one step.
  struct Record {
    at::Tensor input, normed;
    // The block's own, if a norm follows it.
    at::Tensor result;
    std::unique_ptr<Block::Tape> tape;
  };

  bool selects_outputs(std::size_t step) const;
  Context context(std::size_t step) const;
  at::Tensor new_hidden() const;
  at::Tensor room_for_norm(std::size_t step, bool taped) const;
  void start(std::size_t step, const at::Tensor& input, bool taped);
  void run(std::size_t step, const at::Tensor& out, bool taped, bool starts_next);
  void derive(std::size_t step, const at::Tensor& d_hidden);

  const Model& model_;
  const Kernels& kernels_;
  PassInputs in_;
  Arena& arena_;
  Arena::Scope scope_;
  const Cache* cache_ = nullptr;
  // For the norms that no record keeps.
  at::Tensor normed_;
  std::vector<Record> records_;
};

}  // namespace noria::model
