#pragma once

#include <vector>

#include "noria/model/adapter.h"
#include "noria/model/model.h"

namespace noria::model {

// Consecutive rows that use one adapter. Rows in no range use the base model.
struct AdapterRange {
  const Adapter* adapter;
  std::int64_t first_row;
  std::int64_t rows;
};

// The same adapter, or none if it is null, for every row.
inline std::vector<AdapterRange> all_rows(const Adapter* adapter, std::int64_t rows) {
  if (adapter == nullptr) return {};
  return {{adapter, 0, rows}};
}

// The layers that hold parameters. Each backward call adds to the gradients of those being trained.
class Modules {
 public:
  Modules(const Model& model, std::vector<AdapterRange> adapters);

  at::Tensor linear(const Linear& layer, const at::Tensor& x) const;
  // Adds the input's gradient to `d_x`, or creates it if `d_x` is undefined.
  at::Tensor linear_backward(const Linear& layer, const at::Tensor& x, const at::Tensor& d_out,
                             at::Tensor d_x = {}) const;

  at::Tensor norm(const Parameter& weight, const at::Tensor& x) const;
  at::Tensor norm_backward(const Parameter& weight, const at::Tensor& x, const at::Tensor& d_out) const;

 private:
  at::Tensor product(const at::Tensor& a, const at::Tensor& b) const;

  const Kernels& kernels_;
  double epsilon_;
  std::vector<AdapterRange> adapters_;
};

}  // namespace noria::model
