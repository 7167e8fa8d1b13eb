#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "noria/model/model.h"

namespace noria::model {

// Keys and values of past tokens, [layers, slots, kv_heads, head_dim]. On the CPU, a slot takes memory once written.
struct KvStore {
  KvStore(const Model& model, std::int64_t slots)
      : keys(at::empty({model.config().layers, slots, model.config().kv_heads, model.config().head_dim},
                       at::dtype(at::kFloat).device(model.device()))),
        values(at::empty(keys.sizes(), keys.options())) {}

  static std::int64_t slot_bytes(const Config& config) {
    return 2 * config.layers * config.kv_heads * config.head_dim * std::int64_t{sizeof(float)};
  }

  void copy(std::int64_t from_slot, std::int64_t to_slot, std::int64_t count) const {
    keys.narrow(1, to_slot, count).copy_(keys.narrow(1, from_slot, count));
    values.narrow(1, to_slot, count).copy_(values.narrow(1, from_slot, count));
  }

  at::Tensor keys;
  at::Tensor values;
};

}  // namespace noria::model
