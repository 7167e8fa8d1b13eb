#include "noria/serve/batch_sampler.h"

#include "noria/base/candidates.h"
#include "noria/base/parallel.h"
#include "noria/model/portable_kernels.h"
#include "noria/model/tensors.h"

namespace noria::serve {
namespace {

using Results = std::vector<std::optional<Sampled>>;

// Where a row is sampled: on the device, on the host from its likeliest logits alone, or on the host from all.
enum class Way { kDevice, kShortlist, kHost };

Way way_of(const SampleRequest& request) {
  const Sampling& s = request.sampling;
  if (request.given || !request.banned.empty() || s.repetition_penalty != 1 || s.logprobs != 0) return Way::kHost;
  if (!s.truncates()) return Way::kDevice;
  return s.top_k > 0 && s.top_k <= kMaxCandidates ? Way::kShortlist : Way::kHost;
}

Results draw_on_device(const model::PortableKernels& kernels, const at::Tensor& logits,
                       std::span<const SampleRequest> requests) {
  std::vector<double> settings;
  for (const auto& [sampling, history, banned, given] : requests) {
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

Results draw_on_host(const at::Tensor& logits, std::span<const SampleRequest> requests) {
  const at::Tensor host = logits.cpu();
  return sample_rows(std::span(host.data_ptr<float>(), host.numel()), requests);
}

Results draw_from_shortlists(const at::Tensor& logits, std::span<const SampleRequest> requests) {
  std::int64_t width = 0;
  for (const SampleRequest& request : requests) width = std::max(width, request.sampling.top_k);
  width = std::min(width, logits.size(1));
  // In the vocabulary's order, so that a random number draws the token that it would draw from the whole row.
  const at::Tensor shortlists = std::get<0>(std::get<1>(logits.topk(width, 1, true, false)).sort(1));
  Results results = draw_on_host(logits.gather(1, shortlists), requests);
  const at::Tensor tokens = shortlists.to(at::kCPU, at::kInt).contiguous();
  for (const Token* row = tokens.const_data_ptr<Token>(); std::optional<Sampled>& result : results) {
    if (result) {
      result->token = row[result->token];
      for (Token& candidate : result->candidates) candidate = row[candidate];
    }
    row += width;
  }
  return results;
}

}  // namespace

Results sample_batch(const model::Model& model, const at::Tensor& logits, std::span<const SampleRequest> requests) {
  if (model.portable() == nullptr) return draw_on_host(logits, requests);
  Results results(requests.size());
  for (const Way way : {Way::kDevice, Way::kShortlist, Way::kHost}) {
    std::vector<std::int64_t> rows;
    std::vector<SampleRequest> chosen;
    for (std::int64_t row = 0; row < std::ssize(requests); ++row) {
      if (way_of(requests[row]) == way) chosen.push_back(requests[rows.emplace_back(row)]);
    }
    if (rows.empty()) continue;
    const at::Tensor part =
        rows.size() == requests.size() ? logits : logits.index_select(0, model::to_tensor(rows, logits.device()));
    Results drawn = way == Way::kDevice      ? draw_on_device(*model.portable(), part, chosen)
                    : way == Way::kShortlist ? draw_from_shortlists(part, chosen)
                                             : draw_on_host(part, chosen);
    for (std::size_t i = 0; i < rows.size(); ++i) results[rows[i]] = std::move(drawn[i]);
  }
  return results;
}

Results sample_rows(std::span<float> logits, std::span<const SampleRequest> requests) {
  Results results(requests.size());
  parallel_for(requests.size(), [&](std::size_t i) {
    const std::size_t vocabulary = logits.size() / requests.size();
    const auto& [sampling, history, banned, given] = requests[i];
    const std::span<float> row = logits.subspan(i * vocabulary, vocabulary);
    results[i] = given ? score(row, *given, sampling.prompt_logprobs) : sample(row, sampling, history, banned);
  });
  return results;
}

}  // namespace noria::serve
