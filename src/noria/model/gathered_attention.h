#pragma once

#include <memory>
#include <span>

#include "noria/model/attention.h"

namespace noria::model {

// Which slot each gathered row is a copy of. For the way back, the rows by slot, and where each slot's rows start.
struct KeyCopies {
  at::Tensor slots, rows{}, starts{};

  // `slot_count` is 0 if there is no way back.
  static KeyCopies of(std::span<const std::int64_t> slots, std::int64_t slot_count, at::Device device);
};

// The two moves around FlashAttention, by ATen.
class KeyCopier {
 public:
  virtual ~KeyCopier() = default;

  // The queries stay as they are.
  virtual QueriesKeysValues gather(const QueriesKeysValues& in, const KeyCopies& copies) const;
  // Sets `d_in`, summing over the copies of each key and value.
  virtual void gather_backward(const QueriesKeysValues& d_gathered, const KeyCopies& copies,
                               const QueriesKeysValues& d_in) const;
};

// Attention for any device. It copies each span's keys and values into one run, which turns a prefix tree into the
// sequences of varying length that FlashAttention takes, many in a call. Only that copy repeats a shared prefix: its
// queries, and everything outside attention, are computed once. Where PyTorch has no such kernel for the device, type
// or head size, and for a window or a scale of the model's own, a loop over the spans does the same in fp32. Queries
// outside the spans are left alone.
std::unique_ptr<Attention> gathered_attention(const HeadShape& shape, std::span<const AttentionSpan> spans,
                                              Attention::Use use, const KeyCopier& copier);

}  // namespace noria::model
