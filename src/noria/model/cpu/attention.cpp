#include "noria/model/cpu/attention.h"

#include <algorithm>
#include <limits>

#include "noria/base/parallel.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/rows.h"
#include "noria/model/cpu/scratch.h"
#include "noria/model/cpu/slots.h"

namespace noria::model::cpu {
namespace {

using std::int64_t;

int64_t padded(int64_t count) { return (count + kPadding - 1) / kPadding * kPadding; }

// One bundle and one KV head. Its rows are the members' query heads that share that KV head. A row of weights has the
// shared slots first, and the member's own right after the last of those.
class Tile {
 public:
  Tile(const Attention& input, const Bundle& bundle, int64_t kv_head)
      : input_(input),
        bundle_(bundle),
        kv_head_(kv_head),
        group_(input.heads / input.kv_heads),
        dim_(input.head_dim),
        rows_(std::ssize(bundle.members) * group_),
        keys_(std::ssize(bundle.shared)),
        width_(
            padded(keys_ + std::ssize(std::ranges::max(bundle.members, {}, [](auto& m) { return m.own.size(); }).own))),
        scale_(input.scale) {}

  void forward(float* out) const {
    thread_local Scratch scratch;
    float* q = scratch.floats((rows_ + padded(keys_)) * dim_ + rows_ * width_);
    float* kv = q + rows_ * dim_;
    float* p = kv + padded(keys_) * dim_;
    weigh(q, kv, p);
    if (keys_ > 0) {
      gather_shared(input_.values, kv);
      gemm(rows_, dim_, keys_, by_key(p), by_dim(kv), {q, dim_});
    } else {
      std::fill_n(q, rows_ * dim_, 0.0F);
    }
    for (int64_t row = 0; const Bundle::Member& member : bundle_.members) {
      add_weighted(slots(input_.values, member.own), group_, p + row * width_ + keys_, width_, q + row * dim_);
      row += group_;
    }
    scatter_rows(q, out);
  }

  void backward(const float* d_out, const AttentionGradients& d) const {
    thread_local Scratch scratch;
    float* q = scratch.floats(2 * ((rows_ + width_) * dim_ + rows_ * width_));
    float* k = q + rows_ * dim_;
    float* v = k + width_ * dim_;
    float* d_o = v + width_ * dim_;
    float* p = d_o + rows_ * dim_;
    float* d_p = p + rows_ * width_;
    weigh(q, k, p);
    gather_shared(input_.values, v);
    gather_rows(d_out, d_o);
    gemm(rows_, width_, dim_, by_dim(d_o), by_dim(v).transposed(), {d_p, width_});
    for (int64_t row = 0; row < rows_; ++row) softmax_backward(width_, scale_, p + row * width_, d_p + row * width_);
    // From here each result overwrites an operand that is no longer needed.
    gemm(keys_, dim_, rows_, by_key(p).transposed(), by_dim(d_o), {v, dim_});
    add_to_shared(v, d.values);
    gemm(keys_, dim_, rows_, by_key(d_p).transposed(), by_dim(q), {v, dim_});
    add_to_shared(v, d.keys);
    gemm(rows_, dim_, keys_, by_key(d_p), by_dim(k), {q, dim_});
    scatter_rows(q, d.queries);
  }

 private:
  Matrix by_dim(const float* data) const { return {data, dim_, 1}; }
  Matrix by_key(const float* data) const { return {data, width_, 1}; }
  Slots slots(const float* data, std::span<const int64_t> which) const {
    return {data + kv_head_ * input_.head_stride, input_.slot_stride, dim_, which};
  }
  int64_t query_offset(const Bundle::Member& member) const {
    return (member.query * input_.heads + kv_head_ * group_) * dim_;
  }

  void gather_rows(const float* from, float* to) const {
    for (const Bundle::Member& member : bundle_.members)
      to = std::copy_n(from + query_offset(member), group_ * dim_, to);
  }
  void scatter_rows(const float* from, float* to) const {
    for (const Bundle::Member& member : bundle_.members) {
      std::copy_n(from, group_ * dim_, to + query_offset(member));
      from += group_ * dim_;
    }
  }
  void gather_shared(const float* from, float* to) const {
    gather(slots(from, bundle_.shared), to);
    std::fill(to + keys_ * dim_, to + padded(keys_) * dim_, 0.0F);
  }
  void add_to_shared(const float* from, float* to) const {
    to += kv_head_ * dim_;
    scatter_add({to, input_.kv_heads * dim_, dim_, bundle_.shared}, from, to);
  }

  // Gathers the queries and the shared keys, and leaves the attention weights in p[rows, width].
  void weigh(float* q, float* k, float* p) const {
    gather_rows(input_.queries, q);
    gather_shared(input_.keys, k);
    gemm(rows_, padded(keys_), dim_, by_dim(q), by_dim(k).transposed(), {p, width_});
    for (const Bundle::Member& member : bundle_.members) {
      dot_each(slots(input_.keys, member.own), group_, q, p + keys_, width_);
      for (int64_t i = 0; i < group_; ++i) {
        std::fill_n(p + i * width_, member.expired, std::numeric_limits<float>::lowest());
      }
      masked_softmax(group_, member.visible + std::ssize(member.own), width_, scale_, p);
      q += group_ * dim_;
      p += group_ * width_;
    }
  }

  const Attention& input_;
  const Bundle& bundle_;
  int64_t kv_head_;
  int64_t group_;
  int64_t dim_;
  int64_t rows_;
  int64_t keys_;
  int64_t width_;
  float scale_;
};

}  // namespace

void attend(const Attention& input, float* out) {
  parallel_for(input.bundles.size() * input.kv_heads, [&input, out](int64_t task) {
    Tile(input, input.bundles[task / input.kv_heads], task % input.kv_heads).forward(out);
  });
}

void attend_backward(const Attention& input, const float* d_out, const AttentionGradients& gradients) {
  // Bundles share slots, so they are dealt to parts that each add into their own copy of the key and value gradients.
  const int64_t parts = (2 * static_cast<int64_t>(thread_count()) + input.kv_heads - 1) / input.kv_heads;
  const int64_t size = input.slots * input.kv_heads * input.head_dim;
  thread_local Scratch scratch;
  float* copies = scratch.floats((parts - 1) * 2 * size);
  const auto of_part = [&](int64_t part) -> AttentionGradients {
    if (part == 0) return gradients;
    return {gradients.queries, copies + (2 * part - 2) * size, copies + (2 * part - 1) * size};
  };
  parallel_for(2 * parts, [&](int64_t task) {
    std::fill_n(task % 2 == 0 ? of_part(task / 2).keys : of_part(task / 2).values, size, 0.0F);
  });
  parallel_for(parts * input.kv_heads, [&](int64_t task) {
    const int64_t part = task / input.kv_heads;
    for (std::size_t i = part; i < input.bundles.size(); i += parts) {
      Tile(input, input.bundles[i], task % input.kv_heads).backward(d_out, of_part(part));
    }
  });
  constexpr int64_t kRun = 32 * 1024;
  parallel_for((size + kRun - 1) / kRun, [&](int64_t task) {
    const int64_t first = task * kRun, count = std::min(kRun, size - first);
    for (int64_t part = 1; part < parts; ++part) {
      for (const auto which : {&AttentionGradients::keys, &AttentionGradients::values}) {
        float* total = gradients.*which + first;
        std::transform(total, total + count, of_part(part).*which + first, total, std::plus());
      }
    }
  });
}

}  // namespace noria::model::cpu
