#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "noria/model/arena.h"
#include "noria/model/model.h"

namespace noria::model {

// Keys and values of past tokens. On the CPU, a slot takes memory once written.
class KvStore {
 public:
  KvStore(const Model& model, std::int64_t slots)
      : all_(Arena(model.device())
                 .take({2 * model.config().layers, model.config().kv_heads, slots, model.config().head_dim},
                       model.compute_type())
                 .transpose(1, 2)),
        planes_(all_.unbind()) {}

  static std::int64_t slot_bytes(const Model& model) {
    const Config& c = model.config();
    return 2 * c.layers * c.kv_heads * c.head_dim * static_cast<std::int64_t>(c10::elementSize(model.compute_type()));
  }

  // [slots, kv_heads, head_dim], but with one head's slots together in memory, where decoding reads them in order.
  const at::Tensor& keys(std::size_t layer) const { return planes_[2 * layer]; }
  const at::Tensor& values(std::size_t layer) const { return planes_[2 * layer + 1]; }

  void copy(std::int64_t from_slot, std::int64_t to_slot, std::int64_t count) const {
    all_.narrow(1, to_slot, count).copy_(all_.narrow(1, from_slot, count));
  }

 private:
  at::Tensor all_;
  std::vector<at::Tensor> planes_;
};

}  // namespace noria::model
