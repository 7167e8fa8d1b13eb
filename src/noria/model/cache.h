#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "noria/model/model.h"

namespace noria::model {

// What a replica remembers of past tokens. A slot holds one token's keys, values and route, and a cell holds one
// sequence's recurrent state. On the CPU, either takes memory once written.
class Cache {
 public:
  Cache(const Model& model, std::int64_t slots, std::int64_t cells);

  static std::int64_t slot_bytes(const Model& model);
  static std::int64_t cell_bytes(const Model& model);

  // [slots, kv_heads, head_dim], but with one head's slots together in memory, where decoding reads them in order.
  const at::Tensor& keys(std::int64_t layer) const { return planes_[2 * layer]; }
  const at::Tensor& values(std::int64_t layer) const { return planes_[2 * layer + 1]; }
  // int16 [slots, Inventory::route_width]: the experts that each token met, or -1 where it skipped a block.
  const at::Tensor& routes() const { return routes_; }

  // fp32 [cells, value_heads, key_dim, value_dim]
  at::Tensor states(std::int64_t layer) const { return states_[layer]; }
  // [cells * (taps - 1), width]: what the convolution has yet to read again.
  at::Tensor recent_inputs(std::int64_t layer) const { return recent_inputs_[layer].flatten(0, 1); }

  void copy_slots(std::int64_t from, std::int64_t to, std::int64_t count) const;
  void copy_cell(std::int64_t from, std::int64_t to) const;

 private:
  at::Tensor all_planes_, routes_, states_, recent_inputs_;
  std::vector<at::Tensor> planes_;
};

}  // namespace noria::model
