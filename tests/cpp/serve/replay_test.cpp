#include <gtest/gtest.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "noria/net/api.h"
#include "noria/net/base64.h"
#include "noria/net/client.h"
#include "noria/serve/model_runner.h"
#include "noria/serve/replica.h"
#include "support/wait.h"

namespace noria::serve {
namespace {

using nlohmann::json;
using Experts = std::vector<std::int16_t>;

// It counts on from the last token, and sends each token to the expert of its own number.
class CountingRunner : public ModelRunner {
 public:
  explicit CountingRunner(std::int64_t width) : width_(width) {}

  ModelCard card() const override { return {.engine = "test", .dtype = "", .vocab_size = 9999, .route_width = width_}; }
  const Capacity& capacity() const override { return capacity_; }
  std::shared_ptr<const LoadedAdapter> load_adapter(const Files&) override { return nullptr; }
  bool is_asynchronous() const override { return false; }
  std::vector<MutableTensorView> stored_weights() override { return {}; }
  void take_changes(const Patch&) override {}

  void run(const Plan& plan, std::span<const LoadedAdapter* const>) override {
    for (const auto& [from, to, count] : plan.copies) std::copy_n(&slots_[from], count, &slots_[to]);
    for (const AttentionSpan& span : plan.layout.spans) {
      for (std::int64_t i = 0; i < span.queries; ++i)
        slots_[span.slots[span.context() + i]] = plan.layout.tokens[span.first_query + i];
    }
  }

  std::vector<std::optional<Sampled>> sample(std::span<const SampleRequest> requests,
                                             std::span<const std::int64_t>) override {
    std::vector<std::optional<Sampled>> results(requests.size());
    for (std::size_t i = 0; i < requests.size(); ++i) results[i] = Sampled{requests[i].history.back() + 1, 0, {}};
    return results;
  }

  Experts routes(std::span<const std::int64_t> slots) const override {
    Experts experts;
    for (const std::int64_t slot : slots)
      experts.insert(experts.end(), width_, static_cast<std::int16_t>(slots_[slot]));
    return experts;
  }

 private:
  std::int64_t width_;
  Capacity capacity_{{.blocks = 64, .max_sequences = 4, .max_step_tokens = 8}, 1024};
  Tokens slots_ = Tokens(64 * kBlockTokens);
};

json ask_counter(std::int64_t width, json body) {
  TextCodec text;
  text.decode = [](const Tokens& tokens) {
    std::string spelled;
    for (const Token token : tokens) spelled += "<" + std::to_string(token) + ">";
    return spelled;
  };
  Options options;
  options.port = 0;
  const Replica replica(std::make_unique<CountingRunner>(width), {}, options, text);
  net::EventLoop loop;
  net::Client client(loop);
  body.emplace("prompt", Tokens{300, 7, 20});
  const net::Request request = net::json_request("/v1/completions", body.dump());
  return json::parse(client.fetch(net::Url::parse(replica.url()), request, noria::testing::kPatience).body);
}

Experts routes_in(const json& choice) {
  const std::string bytes = net::from_base64(choice.at("routes").get<std::string>()).value();
  Experts experts(bytes.size() / sizeof(std::int16_t));
  std::memcpy(experts.data(), bytes.data(), bytes.size());
  return experts;
}

TEST(RoutingReplay, CoversEveryTokenThatWasReadAlsoFromTheCache) {
  Tokens prompt;
  for (Token token = 400; token < 440; ++token) prompt.push_back(token);
  Experts expected(prompt.begin(), prompt.end());
  expected.insert(expected.end(), {440, 441});
  const json reply = ask_counter(1, {{"prompt", prompt}, {"routes_from", 0}, {"max_tokens", 3}, {"n", 2}});
  EXPECT_EQ(routes_in(reply["choices"][0]), expected);
  EXPECT_EQ(routes_in(reply["choices"][1]), expected);
}

TEST(RoutingReplay, BeginsWhereAskedAndEndsWithAStopString) {
  const json reply = ask_counter(2, {{"routes_from", 1}, {"max_tokens", 900}, {"stop", "<22>"}});
  EXPECT_EQ(routes_in(reply["choices"][0]), (Experts{7, 7, 20, 20, 21, 21}));
  EXPECT_EQ(ask_counter(2, {{"routes_from", 3}})["error"]["message"], "routes_from must be at most 2, got 3");
}

TEST(RoutingReplay, IsLeftOutUnlessAskedForKnownAndOfBearableSize) {
  const auto has_routes = [](const json& reply) { return reply.at("choices").at(0).contains("routes"); };
  EXPECT_FALSE(has_routes(ask_counter(2, json::object())));
  EXPECT_FALSE(has_routes(ask_counter(0, {{"routes_from", 0}})));
  EXPECT_FALSE(has_routes(ask_counter(1 << 17, {{"routes_from", 0}, {"max_tokens", 900}, {"stop_token_ids", {21}}})));
}

}  // namespace
}  // namespace noria::serve
