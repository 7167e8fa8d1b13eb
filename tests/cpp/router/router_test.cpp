#include "noria/router/router.h"

#include <gmock/gmock.h>

#include <array>
#include <atomic>
#include <future>

#include "noria/base/error.h"
#include "support/fake_replica.h"
#include "support/wait.h"

namespace noria::router {
namespace {

using nlohmann::json;
using noria::testing::FakeReplica;
using noria::testing::kPatience;
using noria::testing::wait_until;
using ::testing::AllOf;
using ::testing::HasSubstr;

const std::string kCompletions = "/v1/completions";
const std::string kLoad = "/v1/load_lora_adapter";
const std::string kUnload = "/v1/unload_lora_adapter";

FakeReplica::Fault failing(const std::string& path, int status) {
  return [=](const net::Request& request, const net::Responder& responder) {
    if (request.path == path) responder.send(net::error_response(status, "injected"));
    return request.path == path;
  };
}

class RouterTest : public ::testing::Test {
 protected:
  // The router polls only at its start, so a test shows what it learns by asking.
  RouterTest() { restart({}); }

  void restart(Options options) {
    options.upstreams = {replicas_[0].url(), replicas_[1].url()};
    options.port = 0;
    options.poll_interval = Seconds(3600);
    options.probe_timeout = kPatience;
    router_.emplace(options);
    url_ = net::Url::parse(router_->url());
    get("/v1/models");
  }

  net::Response get(const std::string& path) { return client_.fetch(url_, {.path = path}, kPatience); }
  net::Response post(const std::string& path, const json& body) {
    return client_.fetch(url_, net::json_request(path, body.dump()), kPatience);
  }
  net::Response complete(const std::string& model, Version min_version = 0) {
    return post(kCompletions, {{"model", model}, {"min_version", min_version}, {"prompt", {++prompts_}}});
  }
  net::Client::CallId start(const std::string& path, const json& body) {
    return client_.send(url_, net::json_request(path, body.dump()), kPatience, [](const net::Reply&) {});
  }
  std::future<net::Reply> start_stream() {
    const auto reply = std::make_shared<std::promise<net::Reply>>();
    client_.send(
        url_, net::json_request(kCompletions, "{}"), kPatience, [reply](const net::Reply& r) { reply->set_value(r); },
        [this](const net::Response&, const std::string& piece) { streamed_ += piece.size(); });
    return reply->get_future();
  }
  net::Responder first_held() {
    wait_until([&] { return !replicas_[0].held().empty(); });
    return replicas_[0].held().front();
  }
  int inflight(int replica) { return json::parse(get("/proxy/stats").body)["upstreams"][replica]["inflight"]; }

  std::array<FakeReplica, 2> replicas_;
  std::optional<Router> router_;
  net::Url url_;
  int prompts_ = 0;
  std::atomic<std::size_t> streamed_ = 0;
  net::EventLoop loop_;
  net::Client client_{loop_};
};

TEST_F(RouterTest, LoadIsCountedAndEvenOnEveryGeneratingRoute) {
  for (auto& replica : replicas_) replica.hold_all();
  const std::string system(500, 's');
  const std::map<std::string, std::function<json(int)>> routes{
      {kCompletions, [&](int i) { return json{{"prompt", system + std::to_string(i) + "?"}}; }},
      {"/v1/chat/completions",
       [&](int i) { return json{{"messages", {{{"content", system}}, {{"content", std::to_string(i)}}}}}; }}};
  for (const auto& [path, body] : routes) {
    std::vector<net::Client::CallId> calls(480);
    for (int i = 0; i < 480; ++i) calls[i] = start(path, body(i / 8));
    wait_until([&] { return inflight(0) + inflight(1) == 480; });
    EXPECT_EQ(inflight(0), 240) << path;
    for (const auto call : calls) client_.cancel(call);
    wait_until([&] { return inflight(0) + inflight(1) == 0; });
  }
  EXPECT_EQ(json::parse(get("/proxy/stats").body)["router"],
            (json{{"routed", 960}, {"affinity", 840}, {"spilled", 0}, {"unmatched", 120}, {"tracked_blocks", 120}}));
}

TEST_F(RouterTest, ANewAdapterIsFoundAtOnceAndOnlyWhereItIs) {
  replicas_[1].serve("v1", 1);
  for (int i = 0; i < 4; ++i) {
    const net::Response response = complete("v1", 1);
    EXPECT_EQ(response.status, 200);
    EXPECT_EQ(net::header(response.headers, "x-proxy-upstream"), "1");
  }
  EXPECT_TRUE(replicas_[0].received(kCompletions).empty());
}

TEST_F(RouterTest, AnUnknownModelReachesNoReplica) {
  const net::Response response = complete("nobody");
  EXPECT_EQ(response.status, 404);
  EXPECT_EQ(net::error_message(response), "The model `nobody` does not exist.");
  for (auto& replica : replicas_) EXPECT_TRUE(replica.received(kCompletions).empty());
}

TEST_F(RouterTest, HonoursMinVersion) {
  replicas_[0].serve("base", std::nullopt);
  replicas_[1].serve("base", 3);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(complete("base", 2).status, 200);
  EXPECT_TRUE(replicas_[0].received(kCompletions).empty());
  EXPECT_THAT(net::error_message(complete("base", 4)), HasSubstr("version 4"));
}

TEST_F(RouterTest, MergesTheModelLists) {
  replicas_[0].serve("a", 1);
  replicas_[1].serve("a", 1);
  replicas_[1].serve("base", 2);
  EXPECT_EQ(json::parse(get("/v1/models").body), json::parse(R"({"object": "list", "replicas": 2, "data": [
      {"id": "base", "parent": null, "version": 2, "replicas": 1},
      {"id": "a", "parent": "base", "version": 1, "replicas": 2}]})"));
}

TEST_F(RouterTest, TriesElsewhereWhenAReplicaHasDroppedTheModel) {
  for (auto& replica : replicas_) replica.serve("a", 1);
  get("/v1/models");
  replicas_[0].drop("a");
  for (int i = 0; i < 2; ++i) EXPECT_EQ(complete("a").status, 200);
}

TEST_F(RouterTest, ARequestSurvivesItsReplica) {
  replicas_[0].hold_all();
  auto reply = start_stream();
  first_held();
  replicas_[0].kill();
  EXPECT_TRUE(reply.get().ok());
  EXPECT_EQ(get("/health").status, 200);
}

TEST_F(RouterTest, SaysWhyNothingIsUpAndNoticesAReturn) {
  replicas_[0].serve("a", 1);
  get("/v1/models");
  replicas_[0].kill();
  EXPECT_EQ(complete("a").status, 503);
  replicas_[1].kill();
  for (const net::Response& response : {complete("base"), get("/health"), get("/v1/models"), post("/pause", {})}) {
    EXPECT_EQ(response.status, 503);
    EXPECT_THAT(net::error_message(response),
                AllOf(HasSubstr(replicas_[0].url()), HasSubstr(replicas_[1].url()), HasSubstr("refused")));
  }
  replicas_[0].start();
  EXPECT_EQ(complete("a").status, 200);
}

TEST_F(RouterTest, PassesCancellationOn) {
  replicas_[0].hold_all();
  const auto call = start(kCompletions, json::object());
  const net::Responder held = first_held();
  client_.cancel(call);
  wait_until([&] { return held.disconnected(); });
  EXPECT_EQ(inflight(0), 0);
}

class StreamTest : public RouterTest {
 protected:
  StreamTest() {
    replicas_[0].hold_all();
    reply_ = start_stream();
    first_held().begin_stream();
    first_held().write("one");
    wait_until([&] { return streamed_ == 3; });
  }

  std::future<net::Reply> reply_;
};

TEST_F(StreamTest, ArrivesPieceByPiece) {
  first_held().write("more");
  first_held().end_stream();
  EXPECT_TRUE(reply_.get().ok());
  EXPECT_EQ(streamed_, 7);
}

TEST_F(StreamTest, IsCutAndNotRepeatedWhenItsReplicaDies) {
  replicas_[0].kill();
  EXPECT_FALSE(reply_.get().failure.empty());
  EXPECT_TRUE(replicas_[1].received(kCompletions).empty());
}

TEST_F(RouterTest, AStalledRequestIsA504) {
  restart({.request_timeout = Seconds(0.01)});
  replicas_[0].hold_all();
  EXPECT_EQ(complete("base").status, 504);
}

TEST_F(RouterTest, BroadcastsPauseWithItsQuery) {
  EXPECT_EQ(client_.fetch(url_, {.method = "POST", .path = "/pause", .query = {{"mode", "keep"}}}, kPatience).status,
            200);
  for (auto& replica : replicas_) EXPECT_EQ(replica.received("/pause").at(0).query.at("mode"), "keep");
  replicas_[1].inject(failing("/resume", 500));
  EXPECT_EQ(post("/resume", json::object()).status, 500);
}

TEST_F(RouterTest, LoadsAndUnloadsAnAdapterEverywhere) {
  const json adapter{{"lora_name", "a"}, {"load_inplace", true}};
  EXPECT_EQ(post(kLoad, adapter).body, "loaded");
  for (auto& replica : replicas_) EXPECT_TRUE(replica.has("a"));
  EXPECT_EQ(complete("a", 5).status, 200);
  EXPECT_EQ(post(kLoad, adapter).status, 400);
  replicas_[0].drop("a");
  EXPECT_EQ(post(kUnload, adapter).status, 200);
  EXPECT_FALSE(replicas_[1].has("a"));
  EXPECT_EQ(post(kUnload, adapter).status, 404);
}

TEST_F(RouterTest, RollsAFailedLoadBack) {
  replicas_[1].inject(failing(kLoad, 500));
  EXPECT_EQ(net::error_message(post(kLoad, {{"lora_name", "a"}})), "injected");
  EXPECT_EQ(replicas_[0].received(kLoad).size(), 1);
  EXPECT_FALSE(replicas_[0].has("a"));
}

TEST_F(RouterTest, PassesReadsOnAndRefusesOtherWrites) {
  EXPECT_EQ(get("/server_info").body, "/server_info");
  EXPECT_EQ(post("/update_weights", json::object()).status, 404);
  EXPECT_EQ(post(kCompletions, json::array()).status, 400);
  EXPECT_EQ(post(kLoad, json::object()).status, 400);
}

TEST(Router, RefusesBadOptions) {
  EXPECT_THROW(Router({.port = 0}), BadInput);
  EXPECT_THROW(Router({.upstreams = {"http://127.0.0.1:1", "http://127.0.0.1:1/"}, .port = 0}), BadInput);
  EXPECT_THROW(Router({.upstreams = {"http://127.0.0.1:1"}, .port = 0, .imbalance = 0}), BadInput);
}

}  // namespace
}  // namespace noria::router
