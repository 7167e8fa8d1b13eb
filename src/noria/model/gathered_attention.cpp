#include "noria/model/gathered_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>

#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

// Where each span's queries and gathered keys start, and where the last ends.
struct Runs {
  std::vector<int64_t> queries{0}, keys{0};
};

// Attention within each run. Its last query sees all its keys, which is how FlashAttention aligns a causal mask.
// cuDNN aligns it with the first, and so cannot take a branch of a tree.
class Sequences {
 public:
  virtual ~Sequences() = default;
  virtual std::pair<Tensor, Kept> forward(const QueriesKeysValues& in) const = 0;
  virtual QueriesKeysValues backward(const QueriesKeysValues& in, const Tensor& out, std::span<const Tensor> kept,
                                     const Tensor& d_out) const = 0;
};

class Flash final : public Sequences {
 public:
  Flash(const Runs& runs, at::Device device)
      : query_starts_(to_tensor(runs.queries, device).to(at::kInt)),
        key_starts_(to_tensor(runs.keys, device).to(at::kInt)) {
    for (std::size_t i = 1; i < runs.keys.size(); ++i) {
      most_queries_ = std::max(most_queries_, runs.queries[i] - runs.queries[i - 1]);
      most_keys_ = std::max(most_keys_, runs.keys[i] - runs.keys[i - 1]);
    }
  }

  std::pair<Tensor, Kept> forward(const QueriesKeysValues& in) const override {
    const auto [result, log_normalizer, random_state, unused, mask] =
        at::_flash_attention_forward(in.q, in.k, in.v, query_starts_, key_starts_, most_queries_, most_keys_,
                                     /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false);
    return {result, {log_normalizer, random_state, unused}};
  }

  QueriesKeysValues backward(const QueriesKeysValues& in, const Tensor& out, std::span<const Tensor> kept,
                             const Tensor& d_out) const override {
    const auto [d_q, d_k, d_v] =
        at::_flash_attention_backward(d_out, in.q, in.k, in.v, out, kept[0], query_starts_, key_starts_, most_queries_,
                                      most_keys_, /*dropout_p=*/0, /*is_causal=*/true, kept[1], kept[2]);
    return {d_q, d_k, d_v};
  }

 private:
  Tensor query_starts_, key_starts_;
  int64_t most_queries_ = 0, most_keys_ = 0;
};

// Consecutive queries of one run, with the heads in front: q[kv_heads, group, queries, dim], k[kv_heads, 1, keys, dim].
struct Tile {
  int64_t first_query, queries, first_key, keys, kv_heads, window;
  double scale;

  Tensor rows_of(const Tensor& x) const {
    return x.narrow(0, first_query, queries).unflatten(1, {kv_heads, -1}).permute({1, 2, 0, 3});
  }
  Tensor keys_of(const Tensor& x) const { return x.narrow(0, first_key, keys).transpose(0, 1).unsqueeze(1); }
  Tensor weights(const Tensor& q, const Tensor& k) const {
    const Tensor all = at::ones({queries, keys}, q.options().dtype(at::kBool));
    Tensor unseen = all.triu(keys - queries + 1);
    if (window > 0) unseen |= all.tril(keys - queries - window);
    return (q.matmul(k.mT()) * scale).masked_fill_(unseen, -std::numeric_limits<float>::infinity()).softmax(-1);
  }
};

class Tiled final : public Sequences {
 public:
  Tiled(const Runs& runs, const HeadShape& shape) {
    // Bounds the attention weights held at once to this many rows a head.
    constexpr int64_t kTileQueries = 512;
    for (std::size_t i = 1; i < runs.keys.size(); ++i) {
      for (int64_t first = runs.queries[i - 1]; first < runs.queries[i]; first += kTileQueries) {
        const int64_t count = std::min(kTileQueries, runs.queries[i] - first);
        const int64_t later = runs.queries[i] - first - count;
        int64_t keys = runs.keys[i] - runs.keys[i - 1] - later;
        if (shape.window > 0) keys = std::min(keys, shape.window + count - 1);
        tiles_.push_back(
            {first, count, runs.keys[i] - later - keys, keys, shape.kv_heads, shape.window, shape.score_scale()});
      }
    }
  }

  std::pair<Tensor, Kept> forward(const QueriesKeysValues& in) const override {
    const Tensor q = in.q.to(at::kFloat), k = in.k.to(at::kFloat), v = in.v.to(at::kFloat);
    const Tensor out = at::empty(q.sizes(), in.q.options());
    for (const Tile& tile : tiles_) {
      tile.rows_of(out).copy_(tile.weights(tile.rows_of(q), tile.keys_of(k)).matmul(tile.keys_of(v)));
    }
    return {out, {}};
  }

  QueriesKeysValues backward(const QueriesKeysValues& in, const Tensor& /*out*/, std::span<const Tensor> /*kept*/,
                             const Tensor& d_out) const override {
    const Tensor q = in.q.to(at::kFloat), k = in.k.to(at::kFloat), v = in.v.to(at::kFloat);
    const QueriesKeysValues d_in{at::empty(q.sizes(), in.q.options()), at::zeros_like(k), at::zeros_like(v)};
    for (const Tile& tile : tiles_) {
      const Tensor weights = tile.weights(tile.rows_of(q), tile.keys_of(k));
      const Tensor d_rows = tile.rows_of(d_out).to(at::kFloat);
      const Tensor d_weights = d_rows.matmul(tile.keys_of(v).mT());
      const Tensor d_scores = weights * (d_weights - (d_weights * weights).sum(-1, true)) * tile.scale;
      tile.rows_of(d_in.q).copy_(d_scores.matmul(tile.keys_of(k)));
      tile.keys_of(d_in.k).add_(d_scores.mT().matmul(tile.rows_of(q)).sum(1, true));
      tile.keys_of(d_in.v).add_(weights.mT().matmul(d_rows).sum(1, true));
    }
    return {d_in.q, d_in.k.to(in.k.scalar_type()), d_in.v.to(in.v.scalar_type())};
  }

 private:
  std::vector<Tile> tiles_;
};

// Which GPUs, builds and head sizes have the kernel changes with PyTorch's releases, so it is asked by trying, once.
bool can_fuse(const HeadShape& shape) {
  const at::Device device = shape.options.device();
  if (shape.options.dtype() != at::kBFloat16 || shape.window > 0 || shape.scale) return false;
  static std::mutex mutex;
  static std::map<std::pair<std::string, int64_t>, bool> known;
  const std::lock_guard lock(mutex);
  const auto [answer, is_new] = known.try_emplace({device.str(), shape.dim}, false);
  if (!is_new) return answer->second;
  try {
    const Tensor x = at::zeros({2, 1, shape.dim}, shape.options);
    const Flash flash({{0, 2}, {0, 2}}, device);
    const auto [out, kept] = flash.forward({x, x, x});
    flash.backward({x, x, x}, out, kept, x);
    answer->second = true;
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    spdlog::warn("attention is not fused, and will be slow: {}", cause.substr(0, cause.find_first_of(".\n")));
  }
  return answer->second;
}

// Consecutive spans, whose keys are gathered together.
struct Piece {
  int64_t first_query, queries = 0;
  KeyCopies copies;
  std::unique_ptr<Sequences> sequences;

  Piece(const HeadShape& shape, std::span<const AttentionSpan> spans, bool sums_alone)
      : first_query(spans.front().first_query) {
    Runs runs;
    std::vector<int64_t> slots;
    for (const AttentionSpan& span : spans) {
      slots.insert(slots.end(), span.slots.begin(), span.slots.end());
      runs.queries.push_back(queries += span.queries);
      runs.keys.push_back(std::ssize(slots));
    }
    copies = KeyCopies::of(slots, sums_alone ? queries : 0, shape.options.device());
    if (can_fuse(shape)) {
      sequences = std::make_unique<Flash>(runs, shape.options.device());
    } else {
      sequences = std::make_unique<Tiled>(runs, shape);
    }
  }

  Tensor rows_of(const Tensor& x) const { return x.narrow(0, first_query, queries); }
};

// The gradients of keys and values, summed over their copies in fp32.
class KeySums {
 public:
  explicit KeySums(const Tensor& like)
      : k_(at::zeros(like.sizes(), like.options().dtype(at::kFloat))), v_(at::zeros_like(k_)) {}

  void add(const QueriesKeysValues& d_gathered, const KeyCopies& copies) const {
    k_.index_add_(0, copies.slots, d_gathered.k.to(at::kFloat));
    v_.index_add_(0, copies.slots, d_gathered.v.to(at::kFloat));
  }

  void write(const QueriesKeysValues& d_in) const {
    d_in.k.copy_(k_);
    d_in.v.copy_(v_);
  }

 private:
  Tensor k_, v_;
};

class Gathered final : public Attention {
 public:
  Gathered(const HeadShape& shape, std::span<const AttentionSpan> spans, Use use, const KeyCopier& copier)
      : copier_(copier) {
    // The copies grow with samples times prefix, and FlashAttention's backward pass widens them to every query head.
    constexpr std::size_t kMostKeys = 65'536;
    for (std::span rest = spans; !rest.empty();) {
      std::size_t count = 1, keys = rest.front().slots.size();
      while (count < rest.size() && (keys += rest[count].slots.size()) <= kMostKeys) ++count;
      pieces_.emplace_back(shape, rest.first(count), use == Use::kTraining && count == spans.size());
      rest = rest.subspan(count);
    }
  }

  Kept forward(const QueriesKeysValues& in, Tensor& out) const override {
    Kept kept;
    for (const Piece& piece : pieces_) {
      auto [result, own] = piece.sequences->forward(gather(piece, in));
      if (piece.queries == out.size(0)) {
        out = result;
      } else {
        piece.rows_of(out).copy_(result);
      }
      std::ranges::move(own, std::back_inserter(kept));
    }
    return kept;
  }

  void backward(const QueriesKeysValues& in, const Tensor& out, const Kept& kept, const Tensor& d_out,
                const QueriesKeysValues& d_in) const override {
    const std::size_t each = kept.size() / pieces_.size();
    const auto derive = [&](const Piece& piece) {
      return piece.sequences->backward(gather(piece, in), piece.rows_of(out),
                                       std::span(kept).subspan((&piece - pieces_.data()) * each, each),
                                       piece.rows_of(d_out));
    };
    if (pieces_.size() == 1) return copier_.gather_backward(derive(pieces_.front()), pieces_.front().copies, d_in);
    const KeySums sums(in.k);
    for (const Piece& piece : pieces_) {
      const QueriesKeysValues d_gathered = derive(piece);
      piece.rows_of(d_in.q).copy_(d_gathered.q);
      sums.add(d_gathered, piece.copies);
    }
    sums.write(d_in);
  }

 private:
  QueriesKeysValues gather(const Piece& piece, const QueriesKeysValues& in) const {
    return copier_.gather({piece.rows_of(in.q), in.k, in.v}, piece.copies);
  }

  const KeyCopier& copier_;
  std::vector<Piece> pieces_;
};

}  // namespace

KeyCopies KeyCopies::of(std::span<const int64_t> slots, int64_t slot_count, at::Device device) {
  if (slot_count == 0) return {to_tensor(slots, device)};
  std::vector<int64_t> starts(slot_count + 1), rows(slots.size());
  for (const int64_t slot : slots) ++starts[slot];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t row = std::ssize(slots); row-- > 0;) rows[--starts[slots[row]]] = row;
  return {to_tensor(slots, device), to_tensor(rows, device), to_tensor(starts, device)};
}

QueriesKeysValues KeyCopier::gather(const QueriesKeysValues& in, const KeyCopies& copies) const {
  return {in.q, in.k.index_select(0, copies.slots), in.v.index_select(0, copies.slots)};
}

void KeyCopier::gather_backward(const QueriesKeysValues& d_gathered, const KeyCopies& copies,
                                const QueriesKeysValues& d_in) const {
  d_in.q.copy_(d_gathered.q);
  const KeySums sums(d_in.k);
  sums.add(d_gathered, copies);
  sums.write(d_in);
}

std::unique_ptr<Attention> gathered_attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                              Attention::Use use, const KeyCopier& copier) {
  return std::make_unique<Gathered>(shape, spans, use, copier);
}

}  // namespace noria::model
