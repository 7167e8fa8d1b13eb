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
using ::testing::ElementsAre;
using ::testing::HasSubstr;

const std::string kCompletions = "/v1/completions";
const std::string kLoad = "/v1/load_lora_adapter";
const std::string kUnload = "/v1/unload_lora_adapter";

FakeReplica::Fault failing(const std::string& path, int status, const std::string& message = "injected") {
  return [=](const net::Request& request, const net::Responder& responder) {
    if (request.path == path) responder.send(net::error_response(status, message));
    return request.path == path;
  };
}

FakeReplica::Fault holding(FakeReplica& replica, const std::string& path) {
  return [&replica, path](const net::Request& request, const net::Responder& responder) {
    return request.path == path && replica.hold(responder);
  };
}

FakeReplica::Fault lagging() { return failing(kLoad, 404, "Loading lora a failed: No adapter found for /mount"); }

bool pending(const std::future<net::Reply>& reply) { return reply.wait_for(Seconds(0)) != std::future_status::ready; }

class RouterTest : public ::testing::Test {
 protected:
  // The router polls only at its start, so a test shows what it learns by asking.
  RouterTest() { restart({}); }

  void restart(Options options, Seconds poll_interval = Seconds(3600), Seconds probe_timeout = kPatience) {
    options.upstreams = {replicas_[0].url(), replicas_[1].url()};
    options.port = 0;
    options.poll_interval = poll_interval;
    options.probe_timeout = probe_timeout;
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
  std::future<net::Reply> later(const std::string& path, const json& body) {
    const auto reply = std::make_shared<std::promise<net::Reply>>();
    client_.send(url_, net::json_request(path, body.dump()), kPatience,
                 [reply](const net::Reply& r) { reply->set_value(r); });
    return reply->get_future();
  }
  net::Response load(const std::string& name, const std::string& path = "/mount") {
    return post(kLoad, {{"lora_name", name}, {"lora_path", path}});
  }
  net::Response edit(const std::string& method, const std::string& url, net::Headers headers = {}) {
    return client_.fetch(url_,
                         {.method = method,
                          .path = "/proxy/upstreams",
                          .headers = std::move(headers),
                          .body = json{{"url", url}}.dump()},
                         kPatience);
  }
  json upstreams() { return json::parse(get("/proxy/upstreams").body)["upstreams"]; }
  // Asks for completions until the replica has had one.
  void complete_until_reached(FakeReplica& replica, const std::string& model) {
    wait_until([&] {
      get("/v1/models");
      EXPECT_EQ(complete(model).status, 200);
      return !replica.received(kCompletions).empty();
    });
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
      {"/inference/v1/generate",
       [&](int i) {
         Tokens ids(500, 7);
         ids.push_back(i);
         return json{{"token_ids", ids}};
       }},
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
            (json{{"routed", 1440}, {"affinity", 1260}, {"spilled", 0}, {"unmatched", 180}, {"tracked_blocks", 180}}));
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

TEST_F(RouterTest, LatestIsTheNewestVersionOnAnyReplicaThatIsUp) {
  for (auto& replica : replicas_) replica.serve("old", 1);
  replicas_[1].serve("new", 2);
  get("/v1/models");
  const std::string body = R"({"z":0.1,"model":"latest","a":{"y":1,"b":2}})";
  for (int i = 0; i < 3; ++i)
    EXPECT_EQ(client_.fetch(url_, net::json_request(kCompletions, body), kPatience).status, 200);
  EXPECT_TRUE(replicas_[0].received(kCompletions).empty());
  EXPECT_EQ(replicas_[1].received(kCompletions).at(2).body, R"({"z":0.1,"model":"new","a":{"y":1,"b":2}})");
  EXPECT_THAT(net::error_message(complete("latest", 3)), HasSubstr("version 3"));

  replicas_[1].kill();
  EXPECT_EQ(complete("latest").status, 200);
  EXPECT_THAT(replicas_[0].received(kCompletions).at(0).body, HasSubstr(R"("model":"old")"));
}

TEST_F(RouterTest, AModelThatIsNamedLatestKeepsItsName) {
  replicas_[0].serve("latest", std::nullopt);
  replicas_[1].serve("new", 2);
  get("/v1/models");
  EXPECT_EQ(complete("latest").status, 200);
  EXPECT_EQ(replicas_[0].received(kCompletions).size(), 1);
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

TEST_F(RouterTest, RetriesOnlyTheReplicaWhoseMountLagsAndServesNothingMeanwhile) {
  replicas_[1].inject(lagging());
  auto reply = later(kLoad, {{"lora_name", "a"}});
  wait_until([&] { return replicas_[1].received(kLoad).size() >= 2 && replicas_[0].has("a"); });
  replicas_[1].inject(failing(kLoad, 500, "/mount doesn't contain tensors"));
  const std::size_t tries = replicas_[1].received(kLoad).size();
  wait_until([&] { return replicas_[1].received(kLoad).size() >= tries + 2; });
  EXPECT_EQ(json::parse(get("/v1/models").body)["data"].size(), 1);
  EXPECT_EQ(complete("a").status, 404);
  EXPECT_EQ(load("a").status, 409);
  replicas_[1].inject({});
  EXPECT_TRUE(reply.get().ok());
  EXPECT_EQ(replicas_[0].received(kLoad).size(), 1);
  EXPECT_EQ(complete("a").status, 200);
}

TEST_F(RouterTest, ALoadThatRunsOutOfTimeIsA504AndIsUndone) {
  for (const FakeReplica::Fault& fault : {lagging(), holding(replicas_[1], kLoad)}) {
    restart({.load_timeout = Seconds(0.2)});
    replicas_[1].inject(fault);
    EXPECT_EQ(load("a").status, 504);
    wait_until([&] { return get("/v1/models").status == 200 && !replicas_[0].has("a"); });
  }
  // The load that got no answer takes effect after all.
  replicas_[1].serve("a", std::nullopt);
  wait_until([&] { return complete("a").status != 200 && !replicas_[1].has("a"); });
  EXPECT_TRUE(replicas_[1].received(kCompletions).empty());
}

TEST_F(RouterTest, ARefusalEndsALoadAtOnceAndIsItsAnswer) {
  replicas_[0].inject(lagging());
  replicas_[1].inject(failing(kLoad, 500, "rank 64 is greater than max_lora_rank"));
  const net::Response response = load("a");
  EXPECT_EQ(response.status, 500);
  EXPECT_THAT(response.body, HasSubstr("max_lora_rank"));
  EXPECT_EQ(replicas_[1].received(kLoad).size(), 1);
}

TEST_F(RouterTest, AReplicaThatDiesDuringALoadDoesNotFailIt) {
  replicas_[0].hold_all();
  auto reply = later(kLoad, {{"lora_name", "a"}});
  first_held();
  replicas_[0].kill();
  EXPECT_TRUE(reply.get().ok());
  EXPECT_EQ(complete("a").status, 200);
}

TEST_F(RouterTest, AnUnloadWaitsForTheRequestsOnThatAdapter) {
  load("a");
  load("b");
  replicas_[0].inject(holding(replicas_[0], kCompletions));
  auto open = later(kCompletions, {{"model", "a"}});
  const net::Responder held = first_held();
  auto unloaded = later(kUnload, {{"lora_name", "a"}});
  wait_until([&] { return json::parse(get("/v1/models").body)["data"].size() == 2; });
  EXPECT_EQ(complete("a").status, 404);
  EXPECT_EQ(post(kUnload, {{"lora_name", "b"}}).status, 200);
  EXPECT_TRUE(pending(unloaded) && replicas_[0].has("a") && replicas_[1].has("a"));
  held.send(net::json_response("{}"));
  EXPECT_TRUE(open.get().ok());
  EXPECT_TRUE(unloaded.get().ok());
  EXPECT_FALSE(replicas_[0].has("a") || replicas_[1].has("a"));
}

TEST_F(RouterTest, ARequestThatOutlastsTheUnloadsWaitEndsOnItsOwnAdapter) {
  restart({.unload_wait = Seconds(0.01)});
  load("a");
  replicas_[0].inject(holding(replicas_[0], kCompletions));
  auto open = later(kCompletions, {{"model", "a"}});
  const net::Responder held = first_held();
  EXPECT_EQ(post(kUnload, {{"lora_name", "a"}}).status, 200);
  held.send(net::json_response("{}"));
  EXPECT_TRUE(open.get().ok());
  EXPECT_EQ(post(kUnload, {{"lora_name", "base"}}).status, 404);
}

TEST_F(RouterTest, AReplicaThatReturnsCatchesUpBeforeAnyTraffic) {
  load("old");
  replicas_[0].kill();
  load("a", "/first");
  post(kUnload, {{"lora_name", "old"}});
  load("b");
  client_.fetch(url_, {.method = "POST", .path = "/pause", .query = {{"mode", "keep"}}}, kPatience);
  replicas_[0].restart();
  complete_until_reached(replicas_[0], "base");
  EXPECT_THAT(replicas_[0].paths(), ElementsAre("/pause", kLoad, kLoad, kCompletions));
  EXPECT_EQ(replicas_[0].received("/pause").at(0).query.at("mode"), "keep");
  EXPECT_THAT(replicas_[0].received(kLoad).at(0).body, HasSubstr("/first"));
}

TEST_F(RouterTest, ARestartBetweenTwoPollsIsNoticedBeforeAnyTraffic) {
  load("a");
  post("/pause", json::object());
  for (auto& replica : replicas_) replica.restart();
  get("/proxy/stats");  // The router has now seen its connections end.
  wait_until([&] {
    EXPECT_EQ(complete("base").status, 200);
    return !replicas_[0].received(kCompletions).empty() && !replicas_[1].received(kCompletions).empty();
  });
  for (auto& replica : replicas_) {
    std::vector<std::string> paths = replica.paths();
    paths.resize(3);
    EXPECT_THAT(paths, ElementsAre("/pause", kLoad, kCompletions));
  }
}

TEST_F(RouterTest, ARestartedRouterStillGivesTheAdaptersToAReplicaThatReturns) {
  ASSERT_EQ(load("a", "/mount/a").status, 200);
  restart({});
  EXPECT_THAT(replicas_[0].paths(), ElementsAre(kLoad));
  replicas_[1].restart();
  complete_until_reached(replicas_[1], "a");
  EXPECT_EQ(json::parse(replicas_[1].received(kLoad).at(0).body)["lora_path"], "/mount/a");
}

TEST_F(RouterTest, ARestartedRouterLearnsTheAdaptersOfAReplicaThatItFirstMissed) {
  ASSERT_EQ(load("a", "/mount/a").status, 200);
  for (auto& replica : replicas_) replica.kill();
  restart({});
  replicas_[0].start();
  EXPECT_EQ(complete("a").status, 200);
  replicas_[1].drop("a");
  replicas_[1].start();
  complete_until_reached(replicas_[1], "a");
  EXPECT_EQ(json::parse(replicas_[1].received(kLoad).back().body)["lora_path"], "/mount/a");
}

TEST_F(RouterTest, APassingDenialByAGatewayCostsNoRequestAndNoLoad) {
  restart({.upstream_token = "secret", .load_retry = Seconds(0.001)});
  replicas_[1].kill();
  for (const int status : {401, 403}) {
    const auto deny_once = [&](const std::string& path) {
      replicas_[0].inject([fault = failing(path, status), denied = std::make_shared<std::atomic<bool>>()](
                              const net::Request& request, const net::Responder& responder) {
        return !*denied && (*denied = fault(request, responder));
      });
    };
    deny_once(kCompletions);
    EXPECT_EQ(complete("base").status, 200);
    deny_once(kLoad);
    EXPECT_EQ(load(std::to_string(status)).status, 200);
  }
  replicas_[0].inject(failing(kCompletions, 401));
  const net::Response lasting = complete("base");
  EXPECT_EQ(lasting.status, 503);
  EXPECT_THAT(lasting.body, HasSubstr("denies the router: status 401"));

  // The credentials are then the client's own.
  restart({});
  EXPECT_EQ(complete("base").status, 401);
}

TEST_F(RouterTest, AReplicaThatRefusesAnInheritedAdapterServesWithoutIt) {
  ASSERT_EQ(load("a").status, 200);
  replicas_[1].restart();
  replicas_[1].inject(lagging());
  restart({});
  complete_until_reached(replicas_[1], "base");
  EXPECT_EQ(complete("a").status, 200);
}

TEST_F(RouterTest, AReplicaThatRestartsServesNothingOlderThanTheNudgeAllows) {
  for (auto& replica : replicas_) replica.serve("base", 3);
  ASSERT_EQ(post("/noria/nudge", {{"version", 3}, {"min_version", 3}}).status, 200);
  replicas_[1].serve("base", 0);
  replicas_[1].restart();
  get("/v1/models");
  for (int i = 0; i < 20; ++i) EXPECT_EQ(complete("base").status, 200);
  EXPECT_TRUE(replicas_[1].received(kCompletions).empty());
  replicas_[0].kill();
  get("/v1/models");
  EXPECT_TRUE(net::is_busy(complete("base")));
  replicas_[1].serve("base", 3);
  EXPECT_EQ(complete("base").status, 200);
}

TEST_F(RouterTest, AnAdapterLostBehindAGatewayIsLoadedAgainForTheRequestThatMissesIt) {
  load("a");
  for (auto& replica : replicas_) replica.drop("a");
  EXPECT_EQ(complete("a").status, 200);
}

TEST_F(RouterTest, AReplicaThatWasCutOffNeverServesTheOldWeightsOfAName) {
  load("a", "/old");
  post("/pause", json::object());
  replicas_[0].kill();
  post(kUnload, {{"lora_name", "a"}});
  load("a", "/new");
  post("/reset_prefix_cache", json::object());
  post("/resume", json::object());
  replicas_[0].start();
  complete_until_reached(replicas_[0], "a");
  EXPECT_THAT(replicas_[0].paths(),
              ElementsAre(kLoad, "/pause", "/resume", kUnload, kLoad, "/reset_prefix_cache", kCompletions));
  EXPECT_THAT(replicas_[0].received(kLoad).back().body, HasSubstr("/new"));
}

TEST_F(RouterTest, AReplicaThatCannotLoadAnAdapterStaysOutUntilItCan) {
  load("a");
  replicas_[0].inject(lagging());
  replicas_[0].restart();
  replicas_[1].kill();
  EXPECT_THAT(net::error_message(get("/v1/models")), HasSubstr("No adapter found"));
  EXPECT_EQ(complete("base").status, 503);
  replicas_[0].inject({});
  wait_until([&] { return complete("a").status == 200; });
}

TEST_F(RouterTest, EjectsAReplicaThatFailsWhatOthersServe) {
  restart({.ejection_time = Seconds(3600)});
  replicas_[0].inject(failing(kCompletions, 500));
  for (int i = 0; i < 20; ++i) EXPECT_EQ(complete("base").status, 200);
  EXPECT_EQ(replicas_[0].received(kCompletions).size(), 3);
  EXPECT_EQ(upstreams()[0]["state"], "down");

  // It is still better than none.
  replicas_[0].inject({});
  replicas_[1].kill();
  EXPECT_EQ(complete("base").status, 200);
}

TEST_F(RouterTest, ARequestThatFailsEverywhereEjectsNobody) {
  for (auto& replica : replicas_) replica.inject(failing(kCompletions, 500));
  for (int i = 0; i < 8; ++i) EXPECT_EQ(net::error_message(complete("base")), "injected");
  for (const json& upstream : upstreams()) EXPECT_EQ(upstream["state"], "up");
}

TEST_F(RouterTest, PollsHealthBecauseADeadEngineStillListsItsModels) {
  restart({}, Seconds(0.01));
  replicas_[0].set_health(503);
  wait_until([&] { return upstreams()[0]["state"] == "down"; });
  for (int i = 0; i < 4; ++i) EXPECT_EQ(complete("base").status, 200);
  EXPECT_TRUE(replicas_[0].received(kCompletions).empty());
  replicas_[0].set_health(200);
  wait_until([&] { return upstreams()[0]["state"] == "up"; });
}

TEST_F(RouterTest, ASilentReplicaLosesItsOpenCallsToTheOthers) {
  restart({.silence_timeout = Seconds(0.01)}, Seconds(0.01), Seconds(1));
  replicas_[0].hold_all();
  auto completion = later(kCompletions, json::object());
  auto loaded = later(kLoad, {{"lora_name", "a"}});
  wait_until([&] { return replicas_[0].held().size() == 2; });
  replicas_[0].fall_silent();
  EXPECT_TRUE(completion.get().ok());
  EXPECT_TRUE(loaded.get().ok());
}

TEST_F(RouterTest, AnAddedReplicaGetsTheAdaptersFirst) {
  load("a");
  FakeReplica added;
  added.serve("a", std::nullopt);  // Other weights, for all that the router knows.
  EXPECT_EQ(json::parse(edit("POST", added.url()).body)["upstreams"][2]["state"], "up");
  EXPECT_EQ(json::parse(edit("POST", added.url() + "/").body)["upstreams"].size(), 3);
  complete_until_reached(added, "a");
  EXPECT_THAT(added.paths(), ElementsAre(kUnload, kLoad, kCompletions));
}

TEST_F(RouterTest, ADrainedReplicaFinishesItsRequestsAndLeaves) {
  replicas_[0].inject(holding(replicas_[0], kCompletions));
  auto open = later(kCompletions, json::object());
  const net::Responder held = first_held();
  post("/pause", json::object());
  EXPECT_EQ(json::parse(edit("DELETE", replicas_[0].url()).body)["upstreams"][0]["state"], "draining");
  post("/resume", json::object());
  wait_until([&] { return !replicas_[0].received("/resume").empty(); });
  for (int i = 0; i < 4; ++i) EXPECT_EQ(complete("base").status, 200);
  held.send(net::json_response("{}"));
  EXPECT_TRUE(open.get().ok());
  EXPECT_EQ(upstreams().size(), 1);
  EXPECT_EQ(edit("DELETE", replicas_[0].url()).status, 404);
  EXPECT_EQ(edit("DELETE", replicas_[1].url()).status, 200);
  EXPECT_EQ(complete("base").status, 503);
  edit("POST", replicas_[1].url());
  EXPECT_EQ(complete("base").status, 200);
}

TEST_F(RouterTest, SendsItsTokenOnlyWhereItWasToldTo) {
  restart({.upstream_token = "secret"});
  FakeReplica stranger;
  const net::Response refusal = edit("POST", stranger.url());
  EXPECT_EQ(refusal.status, 403);
  EXPECT_THAT(refusal.body, HasSubstr("--allow-upstream"));
  EXPECT_EQ(upstreams().size(), 2);
  complete("base");
  EXPECT_EQ(net::header(replicas_[0].received(kCompletions).at(0).headers, "authorization"), "Bearer secret");
}

TEST_F(RouterTest, AnAnswerThatComesAfterHeartbeatsIsPassedOnAsItWas) {
  restart({.heartbeat_interval = Seconds(0.01)});
  replicas_[1].kill();
  replicas_[0].inject(holding(replicas_[0], kCompletions));
  auto open = later(kCompletions, json::object());
  const net::Responder held = first_held();
  std::this_thread::sleep_for(Seconds(0.05));
  held.send(net::text_response("\n200 late\n", 422));
  const net::Response answer = open.get().response;
  EXPECT_EQ(answer.status, 422);
  EXPECT_EQ(answer.body, "\n200 late\n");
  EXPECT_EQ(net::header(answer.headers, "content-type"), "text/plain; charset=utf-8");
}

TEST_F(RouterTest, SendsTheReplicasKeyOnlyWhereItWasToldTo) {
  restart({.upstream_key = "secret"});
  EXPECT_EQ(edit("POST", FakeReplica().url()).status, 403);
  complete("base");
  EXPECT_EQ(net::header(replicas_[0].received(kCompletions).at(0).headers, "x-noria-key"), "secret");
}

TEST_F(RouterTest, WebPagesAndRelaysCannotChangeTheFleet) {
  for (const std::string& path : std::vector<std::string>{"/pause", "/resume", kLoad, kUnload, "/noria/nudge"}) {
    const net::Request request{.method = "POST", .path = path, .headers = {{"origin", "null"}}, .body = "{}"};
    EXPECT_EQ(client_.fetch(url_, request, kPatience).status, 403) << path;
  }
  EXPECT_EQ(edit("DELETE", replicas_[0].url(), {{"origin", router_->url()}}).status, 403);
  EXPECT_EQ(edit("DELETE", replicas_[0].url(), {{"x-forwarded-for", "192.0.2.1"}}).status, 403);
  EXPECT_EQ(edit("POST", router_->url()).status, 400);
  EXPECT_EQ(edit("POST", "replica").status, 400);
  EXPECT_TRUE(replicas_[0].paths().empty());
}

TEST_F(RouterTest, AnswersANudgeAtOnceAndPassesItOn) {
  replicas_[0].hold_all();
  EXPECT_EQ(post("/noria/nudge", {{"version", 7}}).status, 200);
  for (auto& replica : replicas_) {
    wait_until([&] { return !replica.received("/noria/nudge").empty(); });
    EXPECT_EQ(replica.received("/noria/nudge")[0].body, R"({"version":7})");
  }
  EXPECT_EQ(post("/noria/nudge", {{"version", -1}}).status, 400);
}

TEST_F(RouterTest, ListsEachReplicasFigures) {
  replicas_[0].serve("v12-0123456789ab", std::nullopt);
  replicas_[0].set_metrics(R"(vllm:num_requests_running{engine="0"} 3.0
vllm:num_requests_running{engine="1"} 4.0
vllm:num_requests_waiting_by_reason{reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.5
vllm:generation_tokens_total{model_name="a} b"} 1.5e+06
)");
  replicas_[1].kill();
  get("/v1/models");
  json expected = json::parse(R"({"state": "up", "inflight": 0, "routed": 0, "version": 12, "running": 7,
      "waiting": null, "kv_cache_usage": 0.5, "prefix_cache_hits": null, "prefix_cache_queries": null,
      "generated_tokens": 1500000, "sync_pause_s": null})");
  expected["url"] = replicas_[0].url();
  EXPECT_EQ(upstreams()[0], expected);
  EXPECT_EQ(upstreams()[1]["state"], "down");
  EXPECT_TRUE(upstreams()[1]["version"].is_null());
}

TEST_F(RouterTest, RequestsPastTheUpstreamLimitWaitTheirTurn) {
  restart({.max_upstream_requests = 1});
  replicas_[0].hold_all();
  const auto held_in_router = [&](int count) {
    wait_until([&] {
      return get("/metrics").body.find(fmt::format("\nnoria:router_held_requests {}\n", count)) != std::string::npos;
    });
  };
  auto first = later(kCompletions, json::object());
  const net::Responder held = first_held();
  const auto abandoned = start(kCompletions, json::object());
  auto last = later(kCompletions, json::object());
  held_in_router(2);
  client_.cancel(abandoned);
  held_in_router(1);
  replicas_[0].inject({});
  held.send(net::json_response("{}"));
  EXPECT_TRUE(first.get().ok() && last.get().ok());
  EXPECT_EQ(json::parse(get("/proxy/stats").body)["router"]["routed"], 2);
}

TEST_F(RouterTest, PassesReadsOnAndRefusesOtherWrites) {
  EXPECT_EQ(get("/server_info").body, "/server_info");
  EXPECT_EQ(post("/update_weights", json::object()).status, 404);
  EXPECT_EQ(post(kCompletions, json::array()).status, 400);
  EXPECT_EQ(post(kLoad, json::object()).status, 400);
  EXPECT_EQ(load("a", std::string(100'000, 'p')).status, 413);
  for (const char* path : {"/v1/../update_weights", "/v1/load%5Flora_adapter"})
    EXPECT_EQ(post(path, json::object()).status, 400) << path;
}

TEST(Router, RefusesBadOptions) {
  EXPECT_THROW(Router({.port = 0}), BadInput);
  EXPECT_THROW(Router({.upstreams = {"http://127.0.0.1:1", "http://127.0.0.1:1/"}, .port = 0}), BadInput);
  EXPECT_THROW(Router({.upstreams = {"http://127.0.0.1:1"}, .port = 0, .imbalance = 0}), BadInput);
}

}  // namespace
}  // namespace noria::router
