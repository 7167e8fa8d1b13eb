#include "noria/serve/batch_sampler.h"

#include "noria/base/parallel.h"
#include "noria/model/portable_kernels.h"
#include "noria/model/tensors.h"

namespace noria::serve {
namespace {

using Results = std::vector<std::optional<Sampled>>;

bool is_plain(const SampleRequest& request) {
  const Sampling& s = request.sampling;
  return request.banned.empty() && s.repetition_penalty == 1 && s.logprobs == 0 && !s.truncates();
}

Results draw_on_device(const model::PortableKernels& kernels, const at::Tensor& logits,
                       std::span<const SampleRequest> requests) {
  std::vector<double> settings;
  for (const auto& [sampling, history, banned] : requests) {
    settings.push_back(sampling.is_greedy() ? 0 : 1 / sampling.temperature);
    settings.push_back(uniform(sampling.seed, history.size()));
  }
  const at::Tensor drawn = kernels.draw(logits, model::to_tensor(settings, logits.device()).view({-1, 2})).cpu();
  Results results(requests.size());
  for (const double* row = drawn.const_data_ptr<double>(); std::optional<Sampled>& result : results) {
    if (row[0] >= 0) result = Sampled{static_cast<Token>(row[0]), static_cast<float>(row[1]), {}};
    row += 2;
  }
  return results;
}

}  // namespace

Results sample_batch(const model::Model& model, const at::Tensor& logits, std::span<const SampleRequest> requests) {
  std::vector<std::int64_t> for_host;
  for (std::int64_t row = 0; row < std::ssize(requests); ++row) {
    if (model.portable() == nullptr || !is_plain(requests[row])) for_host.push_back(row);
  }
  const bool all = for_host.size() == requests.size();
  Results results = all ? Results(requests.size()) : draw_on_device(*model.portable(), logits, requests);
  if (for_host.empty()) return results;

  const at::Tensor host = (all ? logits : logits.index_select(0, model::to_tensor(for_host, logits.device()))).cpu();
  std::vector<SampleRequest> on_host;
  on_host.reserve(for_host.size());
  for (const std::int64_t row : for_host) on_host.push_back(requests[row]);
  Results drawn = sample_rows(std::span(host.data_ptr<float>(), host.numel()), on_host);
  for (std::size_t i = 0; i < for_host.size(); ++i) results[for_host[i]] = std::move(drawn[i]);
  return results;
}

Results sample_rows(std::span<float> logits, std::span<const SampleRequest> requests) {
  Results results(requests.size());
  parallel_for(requests.size(), [&](std::size_t i) {
    const std::size_t vocabulary = logits.size() / requests.size();
    const auto& [sampling, history, banned] = requests[i];
    results[i] = sample(logits.subspan(i * vocabulary, vocabulary), sampling, history, banned);
  });
  return results;
}

}  // namespace noria::serve
