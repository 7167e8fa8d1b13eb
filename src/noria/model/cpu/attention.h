#pragma once

#include <cstdint>
#include <span>

#include "noria/model/layout.h"

namespace noria::model::cpu {

// Queries are [tokens, heads, head_dim]; keys and values are [slots, kv_heads, head_dim].
struct Attention {
  std::span<const AttentionSpan> spans;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t head_dim;
  const float* queries;
  const float* keys;
  const float* values;
};

// Causal attention of each span over its own slots. The cost is the sum over spans of queries times slots.
void attend(const Attention& input, float* out);

// Spans share slots, so they are dealt to `parts` workers that each add into their own zeroed copy of the key and value
// gradients, `part_stride` floats apart. The caller sums the copies; no lock or timing decides the order of a sum.
struct AttentionGradients {
  float* queries;
  float* keys;
  float* values;
  std::int64_t parts;
  std::int64_t part_stride;
};

void attend_backward(const Attention& input, const float* d_out, const AttentionGradients& gradients);

}  // namespace noria::model::cpu
