#pragma once

#include <memory>
#include <vector>

#include "noria/model/kernels.h"

namespace noria::model {

// The tokens whose next token matters, in rising order. The ranges count within them.
struct Outputs {
  std::vector<std::int64_t> tokens;
  std::vector<AdapterRange> adapters;
};

// A layout as the device reads it.
struct PassInputs {
  // One value for each token.
  at::Tensor tokens, positions, slots;
  AdapterRows adapters;
  std::unique_ptr<Attention> attention;
  // Undefined if every token is one.
  at::Tensor outputs{};
  AdapterRows output_adapters{};
};

// The layout must outlive the result.
PassInputs pass_inputs(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters, Outputs outputs,
                       Attention::Use use);

}  // namespace noria::model
