#pragma once

#include "noria/model/gathered_attention.h"

// Attention that reads a Cache's pages where they lie. It has no backward pass.
namespace noria::model::fused {

bool has_paged_kernel(std::int64_t head_dim);

struct PageTable {
  // The words of a cuda::PagedQuery.
  static constexpr std::int64_t kQueryWords = 3;

  std::vector<std::int64_t> queries, pages;

  void add(const AttentionSpan& span);
  // A token that only pads a batch, and gets zeros.
  void add_padding(std::int64_t token);
};

// For a PageTable that lies on the device, and is read anew by each call.
std::unique_ptr<Attention> paged_attention(const HeadShape& shape, at::Tensor queries, at::Tensor pages);

// Long spans, as in prompts, are gathered instead, since FlashAttention reads each key once for many queries.
std::unique_ptr<Attention> paged_attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                           const KeyCopier& copier);

}  // namespace noria::model::fused
