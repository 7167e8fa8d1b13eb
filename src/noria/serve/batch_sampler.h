#pragma once

#include "noria/model/model.h"
#include "noria/serve/sampler.h"

namespace noria::serve {

// sample() for each row of fp32 logits on the model's device. A row that needs only its temperature is drawn there.
// Of a row with top_k the host gets that many logits, and of the others all.
std::vector<std::optional<Sampled>> sample_batch(const model::Model& model, const at::Tensor& logits,
                                                 std::span<const SampleRequest> requests);

// The same for rows that are on the host. It overwrites them.
std::vector<std::optional<Sampled>> sample_rows(std::span<float> logits, std::span<const SampleRequest> requests);

}  // namespace noria::serve
