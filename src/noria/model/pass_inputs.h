#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "noria/model/kernels.h"

namespace noria::model {

// The tokens whose next token matters, in rising order. The ranges count within them.
struct Outputs {
  std::vector<std::int64_t> tokens;
  std::vector<AdapterRange> adapters;
};

// Some of a pass's tokens.
struct Rows {
  std::int64_t count;
  at::Tensor slots;
  AdapterRows adapters;
  // As in Cache::routes(), if any are to be followed again.
  at::Tensor routes{};
};

// fp32 [tokens, pairs]
struct Rotation {
  at::Tensor cos, sin;
};

// The plans of recurrence_plan.h, with the taps as [tokens, taps] on the device.
struct Recurrence {
  std::vector<ChunkTree> trees;
  at::Tensor taps, loaded, saved, saved_to;
};

// A layout as the device reads it.
struct PassInputs {
  at::Tensor tokens;
  Rows all;
  // By their places in the model's Inventory.
  std::vector<Rotation> rotations;
  std::vector<std::unique_ptr<Attention>> attentions{};
  std::optional<Recurrence> recurrence{};
  // The outputs' places among all tokens. Both are absent if every token is one.
  at::Tensor output_places{};
  std::optional<Rows> outputs{};
};

// What comes with a layout for some models.
struct Remembered {
  // In serving, each span's cell of the cache.
  std::span<const std::int64_t> cells{};
  // In training, the route that each token took when it was sampled.
  std::span<const std::int16_t> routes{};
};

// The layout must outlive the result.
PassInputs pass_inputs(const Model& model, const Layout& layout, std::vector<AdapterRange> adapters, Outputs outputs,
                       Attention::Use use, const Remembered& remembered = {});

std::vector<Rotation> rotations_at(const Model& model, const at::Tensor& positions);

}  // namespace noria::model
