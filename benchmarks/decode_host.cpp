// How long a GPU would wait for the replica's host code between two decode steps. A delay stands in for the GPU.
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "noria/base/error.h"
#include "noria/base/time.h"
#include "noria/model/fused/paged_attention.h"
#include "noria/model/process.h"
#include "noria/net/api.h"
#include "noria/net/client.h"
#include "noria/serve/model_runner.h"
#include "noria/serve/replica.h"

namespace noria::serve {
namespace {

constexpr std::int64_t kSequences = 256, kSteps = 64, kRounds = 7;
constexpr Token kVocabulary = 100'000;
// Longer than the host's work beside a step.
constexpr Seconds kDeviceStep{0.006};

class DelayRunner : public ModelRunner {
 public:
  DelayRunner(std::int64_t context, std::vector<Seconds>& waits)
      : capacity_{{.blocks = 2 * kSequences * (context + kSteps) / kBlockTokens,
                   .max_sequences = kSequences,
                   .max_step_tokens = kSequences * context},
                  context + kSteps},
        waits_(waits) {}

  ModelCard card() const override { return {.engine = "delay", .dtype = "", .vocab_size = kVocabulary}; }
  const Capacity& capacity() const override { return capacity_; }
  std::shared_ptr<const LoadedAdapter> load_adapter(const Files& /*files*/) override { return nullptr; }
  bool is_asynchronous() const override { return true; }
  std::vector<MutableTensorView> stored_weights() override { return {}; }
  void take_changes(const Patch& /*patch*/) override {}

  void run(const Plan& plan, std::span<const LoadedAdapter* const> /*adapters*/) override {
    model::fused::PageTable table;
    for (const AttentionSpan& span : plan.layout.spans) table.add(span);
    if (std::ssize(plan.layout.tokens) == kSequences) waits_.push_back(monotonic_now() - idle_from_);
    idle_from_ = monotonic_now() + kDeviceStep;
  }

  std::vector<std::optional<Sampled>> sample(std::span<const SampleRequest> requests,
                                             std::span<const std::int64_t> /*rows*/) override {
    std::vector<std::optional<Sampled>> results(requests.size());
    for (std::optional<Sampled>& result : results) result = Sampled{++drawn_ % kVocabulary, 0, {}};
    // CUDA spins too, so the core stays awake.
    while (monotonic_now() < idle_from_) std::this_thread::yield();
    return results;
  }

 private:
  Capacity capacity_;
  std::vector<Seconds>& waits_;
  Seconds idle_from_{};
  Token drawn_ = 0;
};

Seconds median_wait(std::int64_t context) {
  std::vector<Tokens> prompts(kSequences);
  for (Token own = 0; Tokens& prompt : prompts) prompt.assign(context, own++);
  const nlohmann::json body{{"prompt", prompts}, {"max_tokens", kSteps}};
  std::vector<Seconds> waits;
  {
    Options options;
    options.port = 0;
    const Replica replica(std::make_unique<DelayRunner>(context, waits), {}, options, {});
    net::EventLoop loop;
    net::Client client(loop);
    for (int round = 0; round < kRounds; ++round) {
      const net::Response reply =
          client.fetch(net::Url::parse(replica.url()), net::json_request("/v1/completions", body.dump()), Seconds(60));
      if (reply.status != 200) throw Error("{}", reply.body);
    }
  }
  std::ranges::sort(waits);
  return waits.at(waits.size() / 2);
}

}  // namespace
}  // namespace noria::serve

int main() try {
  noria::model::set_up_process(1);
  for (const std::int64_t context : {128, 1024, 4096}) {
    fmt::print("{} sequences of {} tokens: {:.2f} ms a step\n", noria::serve::kSequences, context,
               1e3 * noria::serve::median_wait(context).count());
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
