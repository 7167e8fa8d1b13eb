#include "noria/model/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "noria/base/parallel.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/rows.h"
#include "noria/model/cpu/scratch.h"

namespace noria::model::cpu {
namespace {

using std::int64_t;

constexpr int64_t kTileQueries = 32;

// Up to kTileQueries queries of one span, for one KV head. Its rows are the query heads that share that KV head.
class Tile {
 public:
  Tile(const Attention& input, const AttentionSpan& span, int64_t kv_head, int64_t first)
      : input_(input),
        span_(span),
        kv_head_(kv_head),
        first_(first),
        group_(input.heads / input.kv_heads),
        dim_(input.head_dim),
        queries_(std::min(kTileQueries, span.queries - first)),
        rows_(queries_ * group_),
        keys_(span.context() + first + queries_),
        scale_(1.0F / std::sqrt(static_cast<float>(dim_))) {}

  void forward(float* out) const {
    thread_local Scratch scratch;
    float* q = scratch.floats((rows_ + 2 * keys_) * dim_ + rows_ * keys_);
    float* k = q + rows_ * dim_;
    float* v = k + keys_ * dim_;
    float* p = v + keys_ * dim_;
    weigh(q, k, v, p);
    gemm(rows_, dim_, keys_, by_key(p), by_dim(v), {q, dim_});
    scatter_rows(q, out);
  }

  void backward(const float* d_out, float* d_queries, float* d_keys, float* d_values) const {
    thread_local Scratch scratch;
    float* q = scratch.floats(2 * ((rows_ + keys_) * dim_ + rows_ * keys_));
    float* k = q + rows_ * dim_;
    float* v = k + keys_ * dim_;
    float* d_o = v + keys_ * dim_;
    float* p = d_o + rows_ * dim_;
    float* d_p = p + rows_ * keys_;
    weigh(q, k, v, p);
    gather_rows(d_out, d_o);
    gemm(rows_, keys_, dim_, by_dim(d_o), by_dim(v).transposed(), {d_p, keys_});
    for (int64_t row = 0; row < rows_; ++row) softmax_backward(keys_, scale_, p + row * keys_, d_p + row * keys_);
    // From here each result overwrites an operand that is no longer needed.
    gemm(keys_, dim_, rows_, by_key(p).transposed(), by_dim(d_o), {v, dim_});
    add_to_slots(v, d_values);
    gemm(keys_, dim_, rows_, by_key(d_p).transposed(), by_dim(q), {v, dim_});
    add_to_slots(v, d_keys);
    gemm(rows_, dim_, keys_, by_key(d_p), by_dim(k), {q, dim_});
    scatter_rows(q, d_queries);
  }

 private:
  Matrix by_dim(const float* data) const { return {data, dim_, 1}; }
  Matrix by_key(const float* data) const { return {data, keys_, 1}; }
  int64_t query_offset(int64_t i) const {
    return ((span_.first_query + first_ + i) * input_.heads + kv_head_ * group_) * dim_;
  }
  int64_t slot_offset(int64_t i) const { return (span_.slots[i] * input_.kv_heads + kv_head_) * dim_; }

  void gather_rows(const float* from, float* to) const {
    for (int64_t i = 0; i < queries_; ++i) std::copy_n(from + query_offset(i), group_ * dim_, to + i * group_ * dim_);
  }
  void scatter_rows(const float* from, float* to) const {
    for (int64_t i = 0; i < queries_; ++i) std::copy_n(from + i * group_ * dim_, group_ * dim_, to + query_offset(i));
  }
  void add_to_slots(const float* from, float* to) const {
    for (int64_t i = 0; i < keys_; ++i, from += dim_) {
      float* slot = to + slot_offset(i);
      std::transform(from, from + dim_, slot, slot, std::plus());
    }
  }

  // Gathers the operands and leaves the attention weights in p[rows, keys].
  void weigh(float* q, float* k, float* v, float* p) const {
    gather_rows(input_.queries, q);
    for (int64_t i = 0; i < keys_; ++i) {
      std::copy_n(input_.keys + slot_offset(i), dim_, k + i * dim_);
      std::copy_n(input_.values + slot_offset(i), dim_, v + i * dim_);
    }
    gemm(rows_, keys_, dim_, by_dim(q), by_dim(k).transposed(), {p, keys_});
    for (int64_t row = 0; row < rows_; ++row, p += keys_) {
      const int64_t visible = keys_ - queries_ + row / group_ + 1;
      softmax(visible, scale_, p);
      std::fill(p + visible, p + keys_, 0.0F);
    }
  }

  const Attention& input_;
  const AttentionSpan& span_;
  int64_t kv_head_;
  int64_t first_;
  int64_t group_;
  int64_t dim_;
  int64_t queries_;
  int64_t rows_;
  int64_t keys_;
  float scale_;
};

struct TileStart {
  const AttentionSpan* span;
  int64_t first;
};

std::vector<TileStart> tile_starts(const Attention& input) {
  std::vector<TileStart> starts;
  for (const AttentionSpan& span : input.spans) {
    for (int64_t first = 0; first < span.queries; first += kTileQueries) starts.push_back({&span, first});
  }
  return starts;
}

}  // namespace

void attend(const Attention& input, float* out) {
  const std::vector<TileStart> starts = tile_starts(input);
  parallel_for(starts.size() * input.kv_heads, [&](int64_t task) {
    const TileStart& start = starts[task / input.kv_heads];
    Tile(input, *start.span, task % input.kv_heads, start.first).forward(out);
  });
}

void attend_backward(const Attention& input, const float* d_out, const AttentionGradients& gradients) {
  const std::vector<TileStart> starts = tile_starts(input);
  parallel_for(gradients.parts * input.kv_heads, [&](int64_t task) {
    const int64_t part = task / input.kv_heads;
    const int64_t offset = part * gradients.part_stride;
    for (std::size_t i = part; i < starts.size(); i += gradients.parts) {
      Tile(input, *starts[i].span, task % input.kv_heads, starts[i].first)
          .backward(d_out, gradients.queries, gradients.keys + offset, gradients.values + offset);
    }
  });
}

}  // namespace noria::model::cpu
