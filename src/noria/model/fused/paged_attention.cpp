#include "noria/model/fused/paged_attention.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/arguments.h"
#include "noria/model/tensors.h"

namespace noria::model::fused {
namespace {

using at::Tensor;
using std::int64_t;

static_assert(kPageSlots == cuda::kTileRows && sizeof(cuda::PagedQuery) == PageTable::kQueryWords * sizeof(int64_t));

std::optional<cuda::Launch> launch_for(int64_t head_dim, const cuda::Paged& paged) {
  if (head_dim == 32) return cuda::PagedAttention<32>{paged};
  if (head_dim == 64) return cuda::PagedAttention<64>{paged};
  if (head_dim == 96) return cuda::PagedAttention<96>{paged};
  if (head_dim == 128) return cuda::PagedAttention<128>{paged};
  return std::nullopt;
}

class ForwardOnly : public Attention {
  void backward(const QueriesKeysValues& /*in*/, const Tensor& /*out*/, const Kept& /*kept*/, const Tensor& /*d_out*/,
                const QueriesKeysValues& /*d_in*/) const final {
    TORCH_INTERNAL_ASSERT(false, "a cache has no gradient");
  }
};

class Paged final : public ForwardOnly {
 public:
  Paged(const HeadShape& shape, Tensor queries, Tensor pages) : queries_(std::move(queries)), pages_(std::move(pages)) {
    // A few rounds of a large GPU's multiprocessors, so that uneven lengths even out.
    constexpr int64_t kEnoughBlocks = 768, kMostSplits = 32;
    const int64_t count = queries_.size(0) / PageTable::kQueryWords;
    const int64_t splits = std::clamp<int64_t>(kEnoughBlocks / (count * shape.kv_heads), 1, kMostSplits);
    partials_ =
        at::empty({count, splits == 1 ? 0 : shape.heads, splits, shape.dim + 2}, shape.options.dtype(at::kFloat));
    arrivals_ = at::zeros({count, shape.heads}, shape.options.dtype(at::kInt));
  }

  Kept forward(const QueriesKeysValues& in, Tensor& out) const override {
    const cuda::Paged paged{.q = rows(in.q),
                            .out = rows(out),
                            .k = heads(in.k),
                            .v = heads(in.v),
                            .queries = reinterpret_cast<const cuda::PagedQuery*>(data<int64_t>(queries_)),
                            .pages = data<int64_t>(pages_),
                            .query_count = partials_.size(0),
                            .heads = static_cast<int>(in.q.size(1)),
                            .kv_heads = static_cast<int>(in.k.size(1)),
                            .splits = static_cast<int>(partials_.size(2)),
                            .partials = data<float>(partials_),
                            .arrivals = data<int>(arrivals_)};
    cuda::launch(out.device(), launch_for(in.q.size(2), paged).value());
    return {};
  }

 private:
  Tensor queries_, pages_, partials_, arrivals_;
};

// Each part has its own queries.
struct Parts final : ForwardOnly {
  std::vector<std::unique_ptr<Attention>> parts;

  Kept forward(const QueriesKeysValues& in, Tensor& out) const override {
    for (const auto& part : parts) part->forward(in, out);
    return {};
  }
};

}  // namespace

bool has_paged_kernel(int64_t head_dim) { return launch_for(head_dim, {}).has_value(); }

void PageTable::add(const AttentionSpan& span) {
  for (int64_t i = 0; i < span.queries; ++i) {
    queries.insert(queries.end(), {span.first_query + i, span.context() + i + 1, std::ssize(pages)});
  }
  for (std::size_t i = 0; i < span.slots.size(); i += kPageSlots) pages.push_back(span.slots[i] / kPageSlots);
}

void PageTable::add_padding(int64_t token) { queries.insert(queries.end(), {token, 0, 0}); }

std::unique_ptr<Attention> paged_attention(const HeadShape& shape, Tensor queries, Tensor pages) {
  return std::make_unique<Paged>(shape, std::move(queries), std::move(pages));
}

std::unique_ptr<Attention> paged_attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                           const KeyCopier& copier) {
  const auto is_short = [](const AttentionSpan& span) { return span.queries <= kPageSlots; };
  auto all = std::make_unique<Parts>();
  PageTable table;
  for (auto next = spans.begin(); next != spans.end();) {
    if (is_short(*next)) {
      table.add(*next++);
    } else {
      const auto first = std::exchange(next, std::find_if(next, spans.end(), is_short));
      all->parts.push_back(gathered_attention(shape, {first, next}, Attention::Use::kServing, copier));
    }
  }
  if (!table.queries.empty()) {
    const at::Device device = shape.options.device();
    all->parts.push_back(paged_attention(shape, to_tensor(table.queries, device), to_tensor(table.pages, device)));
  }
  return all;
}

}  // namespace noria::model::fused
