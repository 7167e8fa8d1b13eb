#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "noria/model/cpu/attention_plan.h"

namespace noria::model::cpu {

// Queries are [tokens, heads, head_dim]; keys and values are [slots, kv_heads, head_dim].
struct Attention {
  std::span<const Bundle> bundles;
  std::int64_t slots;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t head_dim;
  const float* queries;
  const float* keys;
  const float* values;
  // Of keys and values. Their gradients are contiguous.
  std::int64_t slot_stride = kv_heads * head_dim;
  std::int64_t head_stride = head_dim;
  float scale = 1 / std::sqrt(static_cast<float>(head_dim));
};

// Keys and values are read where they lie: a bundle's shared ones once, in matrix products, and then each member's own.
// For a backward pass it also gives the log of each softmax's total, as [tokens, heads].
void attend(const Attention& input, float* out, float* log_totals = nullptr);

struct AttentionGradients {
  float* queries;
  float* keys;
  float* values;
};

// For a plan made without `decoding`. No lock or timing decides the order of a sum.
void attend_backward(const Attention& input, const float* out, const float* log_totals, const float* d_out,
                     const AttentionGradients& gradients);

}  // namespace noria::model::cpu
