#pragma once

#include "noria/model/kernels.h"

namespace noria::model {

// Attention for any device. It copies each span's keys and values into one run, which turns a prefix tree into the
// sequences of varying length that FlashAttention takes, many in a call. Only that copy repeats a shared prefix: its
// queries, and everything outside attention, are computed once. Where PyTorch has no such kernel for the device, type
// or head size, a loop over the spans does the same in fp32.
std::unique_ptr<Attention> gathered_attention(const Model& model, const Layout& layout);

}  // namespace noria::model
