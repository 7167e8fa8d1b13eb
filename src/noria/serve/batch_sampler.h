#pragma once

#include "noria/model/model.h"
#include "noria/serve/sampler.h"

namespace noria::serve {

// sample() for each row of fp32 logits on the model's device. A row that needs only its temperature, as in a run, is
// drawn there. The others are copied to the host.
std::vector<std::optional<Sampled>> sample_batch(const model::Model& model, const at::Tensor& logits,
                                                 std::span<const SampleRequest> requests);

// The same for rows that are on the host. It overwrites them.
std::vector<std::optional<Sampled>> sample_rows(std::span<float> logits, std::span<const SampleRequest> requests);

}  // namespace noria::serve
