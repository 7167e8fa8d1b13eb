#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace noria::model {

// The backward pass adds into `grad`, which is fp32, and which is defined only for what is being trained.
struct Parameter {
  at::Tensor value;
  at::Tensor grad{};
  // The checkpoint's own values, on the host, if `value` is their rounding to bf16.
  at::Tensor exact{};

  const at::Tensor& stored() const { return exact.defined() ? exact : value; }
};

struct Linear {
  // As in transformers, such as "model.layers.0.self_attn.q_proj".
  std::string name;
  // The place in Model::linears().
  std::size_t index = 0;
  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  // The inputs and outputs of all the layers before it.
  std::int64_t factor_offset = 0;
};

// One matrix of one expert: some rows of a parameter, which may hold those of every expert.
struct ExpertWeight {
  const Parameter* of;
  std::int64_t first_row, rows;

  // Of the parameter's value or gradient.
  at::Tensor part(const at::Tensor& whole) const { return whole.view({-1, whole.size(-1)}).narrow(0, first_row, rows); }
};

}  // namespace noria::model
