#include "noria/model/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "noria/base/parallel.h"
#include "noria/model/cpu/direct.h"
#include "noria/model/cpu/rows.h"
#include "noria/model/cpu/scratch.h"
#include "noria/model/cpu/slots.h"
#include "noria/model/cpu/vectors.h"

namespace noria::model::cpu {
namespace {

using std::int64_t;

// With their values and scores, they stay in the nearest caches.
constexpr int64_t kBlockKeys = 96;

// Rows that are an odd number of cache lines apart do not evict each other.
int64_t odd_lines(int64_t floats) { return ((floats + kPadding - 1) / kPadding | 1) * kPadding; }

// One bundle and one KV head. Its queries are the members' heads that share that KV head.
//
// The scores are transposed, a key to a row. Keys and values are then the operands that products broadcast, which may
// lie anywhere, so only the few queries are ever copied, and the softmax needs no sums across a vector.
class Tile {
 public:
  Tile(const Attention& input, const Bundle& bundle, int64_t kv_head)
      : in_(input),
        bundle_(bundle),
        kv_head_(kv_head),
        group_(input.heads / input.kv_heads),
        dim_(input.head_dim),
        queries_(std::ssize(bundle.members) * group_),
        columns_((queries_ + vector_lanes() - 1) / vector_lanes() * vector_lanes()),
        across_(odd_lines(queries_)),
        along_(odd_lines(dim_)) {}

  void forward(float* out, float* log_totals) const {
    thread_local Scratch scratch;
    float* q = scratch.floats(2 * queries_ * along_ + (2 * dim_ + kBlockKeys + 2) * across_);
    float* sums = q + queries_ * along_;
    float* top = sums + queries_ * along_;
    float* total = top + across_;
    gather(in_.queries, in_.scale, q);
    std::fill_n(top, across_, kNoTop);
    std::fill_n(total, across_, 0.0F);
    if (bundle_.shared.empty()) {
      std::fill_n(sums, queries_ * along_, 0.0F);
    } else {
      add_shared(q, top, total, total + across_, sums);
    }
    for (int64_t row = 0; const Bundle::Member& member : bundle_.members) {
      if (!member.own.empty()) add_own(member.own, q + row * along_, top + row, total + row, sums + row * along_);
      row += group_;
    }
    for (int64_t row = 0; row < queries_; ++row) {
      scale(dim_, 1 / total[row], sums + row * along_, out + head_of(row) * dim_);
      if (log_totals != nullptr) log_totals[head_of(row)] = top[row] + std::log(total[row]);
    }
  }

  void backward(const float* out, const float* log_totals, const float* d_out, const AttentionGradients& d) const {
    thread_local Scratch scratch;
    float* q = scratch.floats(2 * queries_ * along_ + (3 * dim_ + 2 * kBlockKeys + 2) * across_);
    float* d_o = q + queries_ * along_;
    float* q_t = d_o + queries_ * along_;
    float* d_o_t = q_t + dim_ * across_;
    float* d_q_t = d_o_t + dim_ * across_;
    float* log_total = d_q_t + dim_ * across_;
    float* mean = log_total + across_;
    float* weights = mean + across_;
    float* d_scores = weights + kBlockKeys * across_;
    std::fill(q_t, weights, 0.0F);
    gather(in_.queries, in_.scale, q);
    gather(d_out, 1, d_o);
    copy_transposed(queries_, dim_, q, along_, q_t, across_);
    copy_transposed(queries_, dim_, d_o, along_, d_o_t, across_);
    for (int64_t row = 0; row < queries_; ++row) {
      log_total[row] = log_totals[head_of(row)];
      mean[row] = dot(dim_, d_o + row * along_, out + head_of(row) * dim_);
    }
    for_blocks([&](int64_t first, int64_t keys) {
      project(in_.keys, first, keys, q_t, weights);
      project(in_.values, first, keys, d_o_t, d_scores);
      hide_unseen(first, keys, weights);
      weigh_columns_backward({weights, keys, queries_, across_}, log_total, mean, d_scores);
      add_transposed(in_.keys, first, keys, d_scores, d_q_t);
      const int64_t stride = in_.kv_heads * dim_;
      for_runs(first, keys, [&](int64_t slot, int64_t key, int64_t count) {
        const int64_t place = slot * stride + kv_head_ * dim_;
        direct_product(count, dim_, queries_, by_query(weights + key * across_), {d_o, along_, 1},
                       {d.values + place, stride, true});
        direct_product(count, dim_, queries_, by_query(d_scores + key * across_), {q, along_, 1},
                       {d.keys + place, stride, true});
      });
    });
    copy_transposed(dim_, queries_, d_q_t, across_, q, along_);
    for (int64_t row = 0; row < queries_; ++row)
      scale(dim_, in_.scale, q + row * along_, d.queries + head_of(row) * dim_);
  }

 private:
  // Among the heads of all tokens.
  int64_t head_of(int64_t row) const {
    return bundle_.members[row / group_].query * in_.heads + kv_head_ * group_ + row % group_;
  }
  Matrix by_query(const float* data) const { return {data, across_, 1}; }
  Matrix from_slot(const float* data, int64_t slot) const {
    return {data + kv_head_ * in_.head_stride + slot * in_.slot_stride, in_.slot_stride, 1};
  }

  void gather(const float* from, float factor, float* to) const {
    for (int64_t row = 0; row < queries_; ++row) scale(dim_, factor, from + head_of(row) * dim_, to + row * along_);
  }

  template <class Body>
  void for_blocks(const Body& body) const {
    const int64_t all = std::ssize(bundle_.shared);
    for (int64_t first = 0, left = (all + kBlockKeys - 1) / kBlockKeys; left > 0; --left) {
      const int64_t keys = std::min(all - first, ((all - first + left - 1) / left + 5) / 6 * 6);
      body(first, keys);
      first += keys;
    }
  }

  // Calls body(slot, key, count) for each run of a block's keys that lie in consecutive slots.
  template <class Body>
  void for_runs(int64_t first, int64_t keys, const Body& body) const {
    const std::span slots = bundle_.shared.subspan(first, keys);
    for (int64_t key = 0, end = 0; key < keys; key = end) {
      for (++end; end < keys && slots[end] == slots[end - 1] + 1;) ++end;
      body(slots[key], key, end - key);
    }
  }

  // table[keys, queries] = rows[keys, dim] columns[dim, queries]
  void project(const float* rows, int64_t first, int64_t keys, const float* columns, float* table) const {
    for_runs(first, keys, [&](int64_t slot, int64_t key, int64_t count) {
      direct_product(count, columns_, dim_, from_slot(rows, slot), by_query(columns), {table + key * across_, across_});
    });
  }

  // columns[dim, queries] += rows[keys, dim]^T table[keys, queries]
  void add_transposed(const float* rows, int64_t first, int64_t keys, const float* table, float* columns) const {
    for_runs(first, keys, [&](int64_t slot, int64_t key, int64_t count) {
      direct_product(dim_, columns_, count, from_slot(rows, slot).transposed(), by_query(table + key * across_),
                     {columns, across_, true});
    });
  }

  // Later members see later keys, so those that miss a key are the first ones, and in a window the last.
  void hide_unseen(int64_t first, int64_t keys, float* table) const {
    const std::vector<Bundle::Member>& members = bundle_.members;
    int64_t early = 0, current = 0;
    for (int64_t key = first; key < first + keys; ++key, table += across_) {
      while (early < std::ssize(members) && members[early].visible <= key) ++early;
      while (current < std::ssize(members) && members[current].expired <= key) ++current;
      std::fill(table, table + early * group_, kUnseen);
      std::fill(table + current * group_, table + columns_, kUnseen);
    }
  }

  void add_shared(const float* q, float* top, float* total, float* spare, float* sums) const {
    float *q_t = spare, *sums_t = q_t + dim_ * across_, *weights = sums_t + dim_ * across_;
    std::fill(q_t, weights, 0.0F);
    copy_transposed(queries_, dim_, q, along_, q_t, across_);
    for_blocks([&](int64_t first, int64_t keys) {
      project(in_.keys, first, keys, q_t, weights);
      hide_unseen(first, keys, weights);
      weigh_columns({weights, keys, queries_, across_}, top, total, dim_, sums_t);
      add_transposed(in_.values, first, keys, weights, sums_t);
    });
    copy_transposed(dim_, queries_, sums_t, across_, sums, along_);
  }

  void add_own(std::span<const int64_t> own, const float* q, float* top, float* total, float* sums) const {
    thread_local Scratch scratch;
    const int64_t keys = std::ssize(own), stride = keys + kPadding;
    float* weights = scratch.floats(group_ * stride);
    const auto slots = [&](const float* data) {
      return Slots{data + kv_head_ * in_.head_stride, in_.slot_stride, dim_, own};
    };
    dot_each(slots(in_.keys), group_, {q, along_}, weights, stride);
    for (int64_t i = 0; i < group_; ++i) {
      scale(dim_, weigh_row(keys, weights + i * stride, top[i], total[i]), sums + i * along_, sums + i * along_);
    }
    add_weighted(slots(in_.values), group_, {weights, stride}, sums, along_);
  }

  const Attention& in_;
  const Bundle& bundle_;
  int64_t kv_head_, group_, dim_, queries_;
  // The queries that products compute, and the strides of tables with a query to a column and to a row.
  int64_t columns_, across_, along_;
};

}  // namespace

void attend(const Attention& input, float* out, float* log_totals) {
  parallel_for(input.bundles.size() * input.kv_heads, [&](int64_t task) {
    Tile(input, input.bundles[task / input.kv_heads], task % input.kv_heads).forward(out, log_totals);
  });
}

void attend_backward(const Attention& input, const float* out, const float* log_totals, const float* d_out,
                     const AttentionGradients& gradients) {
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
      Tile(input, input.bundles[i], task % input.kv_heads).backward(out, log_totals, d_out, of_part(part));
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
