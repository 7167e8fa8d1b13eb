#include "noria/model/gathered_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <mutex>

#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

// Where each span's queries and gathered keys start, and where the last ends.
struct Runs {
  std::vector<int64_t> queries{0}, keys{0};
};

// Each run's last query sees all its keys, which is how FlashAttention aligns a causal mask.
class Fused final : public Attention {
 public:
  Fused(const Runs& runs, at::Device device)
      : query_starts_(to_tensor(runs.queries, device).to(at::kInt)),
        key_starts_(to_tensor(runs.keys, device).to(at::kInt)) {
    for (std::size_t i = 1; i < runs.keys.size(); ++i) {
      most_queries_ = std::max(most_queries_, runs.queries[i] - runs.queries[i - 1]);
      most_keys_ = std::max(most_keys_, runs.keys[i] - runs.keys[i - 1]);
    }
  }

  Kept forward(const QueriesKeysValues& in, const Tensor& out) const override {
    const auto [result, log_normalizer, random_state, unused, mask] =
        at::_flash_attention_forward(in.q, in.k, in.v, query_starts_, key_starts_, most_queries_, most_keys_,
                                     /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false);
    out.copy_(result);
    return {log_normalizer, random_state, unused};
  }

  void backward(const QueriesKeysValues& in, const Tensor& out, const Kept& kept, const Tensor& d_out,
                const QueriesKeysValues& d_in) const override {
    const auto [d_q, d_k, d_v] =
        at::_flash_attention_backward(d_out, in.q, in.k, in.v, out, kept[0], query_starts_, key_starts_, most_queries_,
                                      most_keys_, /*dropout_p=*/0, /*is_causal=*/true, kept[1], kept[2]);
    d_in.q.copy_(d_q);
    d_in.k.copy_(d_k);
    d_in.v.copy_(d_v);
  }

 private:
  Tensor query_starts_, key_starts_;
  int64_t most_queries_ = 0, most_keys_ = 0;
};

// Consecutive queries of one run, with the heads in front: q[kv_heads, group, queries, dim], k[kv_heads, 1, keys, dim].
struct Tile {
  int64_t first_query, queries, first_key, keys, kv_heads;

  Tensor rows_of(const Tensor& x) const {
    return x.narrow(0, first_query, queries).unflatten(1, {kv_heads, -1}).permute({1, 2, 0, 3});
  }
  Tensor keys_of(const Tensor& x) const { return x.narrow(0, first_key, keys).transpose(0, 1).unsqueeze(1); }
  Tensor weights(const Tensor& q, const Tensor& k) const {
    const Tensor future = at::ones({queries, keys}, q.options().dtype(at::kBool)).triu(keys - queries + 1);
    const Tensor scores = q.matmul(k.mT()) / std::sqrt(static_cast<double>(q.size(-1)));
    return scores.masked_fill_(future, -std::numeric_limits<float>::infinity()).softmax(-1);
  }
};

class Tiled final : public Attention {
 public:
  Tiled(const Runs& runs, int64_t kv_heads) {
    // Bounds the attention weights held at once to this many rows a head.
    constexpr int64_t kTileQueries = 512;
    for (std::size_t i = 1; i < runs.keys.size(); ++i) {
      for (int64_t first = runs.queries[i - 1]; first < runs.queries[i]; first += kTileQueries) {
        const int64_t count = std::min(kTileQueries, runs.queries[i] - first);
        const int64_t later = runs.queries[i] - first - count;
        tiles_.push_back({first, count, runs.keys[i - 1], runs.keys[i] - runs.keys[i - 1] - later, kv_heads});
      }
    }
  }

  Kept forward(const QueriesKeysValues& in, const Tensor& out) const override {
    const Tensor q = in.q.to(at::kFloat), k = in.k.to(at::kFloat), v = in.v.to(at::kFloat);
    for (const Tile& tile : tiles_) {
      tile.rows_of(out).copy_(tile.weights(tile.rows_of(q), tile.keys_of(k)).matmul(tile.keys_of(v)));
    }
    return {};
  }

  void backward(const QueriesKeysValues& in, const Tensor& /*out*/, const Kept& /*kept*/, const Tensor& d_out,
                const QueriesKeysValues& d_in) const override {
    const Tensor q = in.q.to(at::kFloat), k = in.k.to(at::kFloat), v = in.v.to(at::kFloat);
    d_in.k.zero_();
    d_in.v.zero_();
    for (const Tile& tile : tiles_) {
      const Tensor weights = tile.weights(tile.rows_of(q), tile.keys_of(k));
      const Tensor d_rows = tile.rows_of(d_out).to(at::kFloat);
      const Tensor d_weights = d_rows.matmul(tile.keys_of(v).mT());
      const Tensor d_scores =
          weights * (d_weights - (d_weights * weights).sum(-1, true)) / std::sqrt(static_cast<double>(q.size(-1)));
      tile.rows_of(d_in.q).copy_(d_scores.matmul(tile.keys_of(k)));
      tile.keys_of(d_in.k).add_(d_scores.mT().matmul(tile.rows_of(q)).sum(1, true));
      tile.keys_of(d_in.v).add_(weights.mT().matmul(d_rows).sum(1, true));
    }
  }

 private:
  std::vector<Tile> tiles_;
};

// Which GPUs, builds and head sizes have the kernel changes with PyTorch's releases, so it is asked by trying, once.
bool can_fuse(const Model& model) {
  if (model.compute_type() != at::kBFloat16) return false;
  static std::mutex mutex;
  static std::map<std::pair<std::string, int64_t>, bool> known;
  const std::lock_guard lock(mutex);
  const auto [answer, is_new] = known.try_emplace({model.device().str(), model.config().head_dim}, false);
  if (!is_new) return answer->second;
  try {
    const Tensor x = at::zeros({2, 1, model.config().head_dim}, at::dtype(at::kBFloat16).device(model.device()));
    const Tensor out = at::empty_like(x);
    const Fused fused({{0, 2}, {0, 2}}, model.device());
    fused.backward({x, x, x}, out, fused.forward({x, x, x}, out), x, {x, x, x});
    answer->second = true;
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    spdlog::warn("attention is not fused, and will be slow: {}", cause.substr(0, cause.find_first_of(".\n")));
  }
  return answer->second;
}

// Consecutive spans, whose keys are gathered together.
class Piece {
 public:
  Piece(const Model& model, std::span<const AttentionSpan> spans) : first_query_(spans.front().first_query) {
    Runs runs;
    std::vector<int64_t> slots;
    for (const AttentionSpan& span : spans) {
      slots.insert(slots.end(), span.slots.begin(), span.slots.end());
      runs.queries.push_back(queries_ += span.queries);
      runs.keys.push_back(std::ssize(slots));
    }
    slots_ = to_tensor(slots, model.device());
    if (can_fuse(model)) {
      runs_ = std::make_unique<Fused>(runs, model.device());
    } else {
      runs_ = std::make_unique<Tiled>(runs, model.config().kv_heads);
    }
  }

  Attention::Kept forward(const QueriesKeysValues& in, const Tensor& out) const {
    return runs_->forward(gather(in), rows_of(out));
  }

  // Sets its own rows of d_in.q, and adds to d_in.k and d_in.v, which are fp32.
  void backward(const QueriesKeysValues& in, const Tensor& out, const Attention::Kept& kept, const Tensor& d_out,
                const QueriesKeysValues& d_in) const {
    const QueriesKeysValues gathered = gather(in);
    const QueriesKeysValues d_runs{rows_of(d_in.q), at::empty_like(gathered.k, at::kFloat),
                                   at::empty_like(gathered.v, at::kFloat)};
    runs_->backward(gathered, rows_of(out), kept, rows_of(d_out), d_runs);
    d_in.k.index_add_(0, slots_, d_runs.k);
    d_in.v.index_add_(0, slots_, d_runs.v);
  }

 private:
  Tensor rows_of(const Tensor& x) const { return x.narrow(0, first_query_, queries_); }
  QueriesKeysValues gather(const QueriesKeysValues& in) const {
    return {rows_of(in.q), in.k.index_select(0, slots_), in.v.index_select(0, slots_)};
  }

  int64_t first_query_, queries_ = 0;
  Tensor slots_;
  std::unique_ptr<Attention> runs_;
};

class Gathered final : public Attention {
 public:
  Gathered(const Model& model, const Layout& layout) {
    // The copies grow with samples times prefix, and FlashAttention's backward pass widens them to every query head.
    constexpr std::size_t kMostKeys = 65'536;
    for (std::span rest(layout.spans); !rest.empty();) {
      std::size_t count = 1, keys = rest.front().slots.size();
      while (count < rest.size() && (keys += rest[count].slots.size()) <= kMostKeys) ++count;
      pieces_.emplace_back(model, rest.first(count));
      rest = rest.subspan(count);
    }
  }

  Kept forward(const QueriesKeysValues& in, const Tensor& out) const override {
    Kept kept;
    for (const Piece& piece : pieces_) std::ranges::move(piece.forward(in, out), std::back_inserter(kept));
    return kept;
  }

  void backward(const QueriesKeysValues& in, const Tensor& out, const Kept& kept, const Tensor& d_out,
                const QueriesKeysValues& d_in) const override {
    const auto zeros = [&] { return at::zeros(in.k.sizes(), in.k.options().dtype(at::kFloat)); };
    const QueriesKeysValues sums{d_in.q, zeros(), zeros()};
    const int64_t each = std::ssize(kept) / std::ssize(pieces_);
    for (auto own = kept.begin(); const Piece& piece : pieces_) {
      piece.backward(in, out, Kept(own, own + each), d_out, sums);
      own += each;
    }
    d_in.k.copy_(sums.k);
    d_in.v.copy_(sums.v);
  }

 private:
  std::vector<Piece> pieces_;
};

}  // namespace

std::unique_ptr<Attention> gathered_attention(const Model& model, const Layout& layout) {
  return std::make_unique<Gathered>(model, layout);
}

}  // namespace noria::model
