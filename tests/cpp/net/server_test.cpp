#include "noria/net/server.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <optional>

#include "net/raw_socket.h"
#include "noria/base/error.h"
#include "noria/net/api.h"
#include "support/wait.h"

namespace noria::net {
namespace {

using noria::testing::kPatience;
using noria::testing::RawSocket;
using noria::testing::wait_until;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr std::string_view kHold = "GET /hold HTTP/1.1\r\n\r\n";

class ServerTest : public ::testing::Test {
 protected:
  void start(const ServerOptions& options = {}) {
    server_.emplace(loop_, options, [this](const Request& request, const Responder& responder) {
      if (request.path == "/hold") return held_.set_value(responder);
      if (request.path == "/throw") throw BadInput("no good");
      if (request.path == "/drop") return;
      responder.send(text_response(request.method + request.path + format_query(request.query) +
                                   std::string(header(request.headers, "x-tag")) + request.body));
    });
  }

  RawSocket connect() const { return RawSocket::connect(server_->port()); }
  Responder held() { return held_.get_future().get(); }

  std::string exchange(std::string_view request) const {
    const RawSocket socket = connect();
    socket.write(request);
    return socket.read_until();
  }

  std::promise<Responder> held_;
  EventLoop loop_;
  std::optional<Server> server_;
};

TEST_F(ServerTest, AnswersPipelinedRequestsInOrderOnOneConnection) {
  start();
  EXPECT_THAT(exchange("POST /a?k=v%21 HTTP/1.1\r\nX-Tag: T\r\nContent-Length: 3\r\n\r\none"
                       "POST /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n"
                       "HEAD /c HTTP/1.1\r\nConnection: close\r\n\r\n"),
              AllOf(ContainsRegex("POST/a\\?k=v%21ToneHTTP.*POST/btwoHTTP.*content-length: 6"), EndsWith("\r\n\r\n")));
}

TEST_F(ServerTest, DemandsItsKeyOnEveryRouteButHealth) {
  start({.api_key = "sesame"});
  const auto get = [&](const std::string& path, const std::string& credentials) {
    return exchange("GET " + path + " HTTP/1.0\r\nAuthorization: " + credentials + "\r\n\r\n");
  };
  for (const char* wrong : {"", "sesame", "Bearer", "Bearer sesam", "Bearer sesamE", "Bearer sesame1", "Basic  sesame"})
    EXPECT_THAT(get("/metrics", wrong), AllOf(StartsWith("HTTP/1.1 401"), EndsWith(R"({"error":"Unauthorized"})")));
  for (const char* path : {"/health/../pause", "/healthy", "/?/health"})
    EXPECT_THAT(get(path, ""), StartsWith("HTTP/1.1 401"));
  for (const char* path : {"/health", "/ping?x=1"}) EXPECT_THAT(get(path, ""), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(get("/metrics", "bearer sesame"), EndsWith("GET/metrics"));
  EXPECT_THAT(exchange("POST / HTTP/1.1\r\nContent-Length: 1000\r\n\r\n"), StartsWith("HTTP/1.1 401"));
  EXPECT_THROW(start({.api_key = "two\nlines"}), BadInput);
}

TEST_F(ServerTest, RequestsSentFarAheadWaitInTheSocketAndAreAllAnswered) {
  start({.max_header_bytes = 256});
  const RawSocket socket = connect();
  socket.write(kHold);
  const Responder first = held();
  std::string ahead;
  for (int i = 0; i < 500; ++i) ahead += "GET /" + std::to_string(i) + " HTTP/1.1\r\n\r\n";
  socket.write(ahead);
  socket.write("GET /last HTTP/1.0\r\n\r\n");
  // More than the socket takes at once.
  first.send(text_response(std::string(8 << 20, '.') + "end"));
  const std::string answers = socket.read_until();
  std::size_t at = answers.find(".endHTTP/1.1 200");
  EXPECT_EQ(at - answers.find("...."), (8 << 20) - 1);
  for (int i = 0; i < 500; ++i) at = answers.find("GET/" + std::to_string(i) + "HTTP", at);
  EXPECT_NE(at, std::string::npos);
  EXPECT_TRUE(answers.ends_with("GET/last"));
}

TEST_F(ServerTest, AsksForAnExpectedBody) {
  start();
  const RawSocket socket = connect();
  socket.write("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\nConnection: close\r\n\r\n");
  EXPECT_EQ(socket.read_until("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  socket.write("hi");
  EXPECT_THAT(socket.read_until(), EndsWith("POST/hi"));
}

TEST_F(ServerTest, RefusesWhatIsPastItsLimits) {
  start({.max_header_bytes = 200, .max_body_bytes = 4});
  EXPECT_THAT(exchange("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\n12345"), StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(exchange("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n123\r\n3\r\n456\r\n"),
              StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(exchange("GET / HTTP/1.1\r\nX: " + std::string(300, 'x') + "\r\n\r\n"), StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(exchange("\x01 nonsense\r\n\r\n"), StartsWith("HTTP/1.1 400"));
}

TEST_F(ServerTest, PastItsLimitOfConnectionsItPutsOffGenerationsAndAnswersProbes) {
  start({.max_connections = 1});
  const RawSocket first = connect();
  EXPECT_THAT(exchange("POST /v1/completions HTTP/1.1\r\n\r\n"),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("retry-after")));
  EXPECT_THAT(exchange("GET /health HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 200"));
  first.write("POST /v1/completions HTTP/1.1\r\n\r\n");
  EXPECT_THAT(first.read_until("completions"), StartsWith("HTTP/1.1 200"));
}

TEST_F(ServerTest, TimesOutAnUnfinishedRequest) {
  start({.read_timeout = Seconds(0.01)});
  EXPECT_THAT(exchange("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\n12"), StartsWith("HTTP/1.1 408"));
}

TEST_F(ServerTest, ClosesAnIdleConnection) {
  start({.idle_timeout = Seconds(0.01)});
  EXPECT_EQ(connect().read_until(), "");
}

TEST_F(ServerTest, AnswersForAHandlerThatThrowsOrForgets) {
  start();
  EXPECT_THAT(exchange("GET /throw HTTP/1.0\r\n\r\n"), AllOf(StartsWith("HTTP/1.1 400"), HasSubstr("no good")));
  EXPECT_THAT(exchange("GET /drop HTTP/1.0\r\n\r\n"), StartsWith("HTTP/1.1 500"));
}

TEST_F(ServerTest, StreamsFromAnotherThread) {
  start();
  const RawSocket socket = connect();
  socket.write(kHold);
  const Responder responder = held();
  responder.begin_stream();
  responder.write("first");
  EXPECT_THAT(socket.read_until("first\r\n"), HasSubstr("transfer-encoding: chunked"));
  responder.write("");
  responder.write("second");
  responder.end_stream();
  responder.write("late");
  EXPECT_EQ(socket.read_until("0\r\n\r\n"), "6\r\nsecond\r\n0\r\n\r\n");
}

TEST_F(ServerTest, ReportsADisconnectEvenToALateListener) {
  start();
  std::atomic<int> calls = 0;
  std::optional<Responder> responder;
  {
    const RawSocket socket = connect();
    socket.write(kHold);
    responder = held();
    responder->on_disconnect([&] { ++calls; });
    EXPECT_FALSE(responder->disconnected());
  }
  wait_until([&] { return calls == 1; });
  responder->on_disconnect([&] { ++calls; });
  wait_until([&] { return calls == 2; });
}

class SlowReaderTest : public ServerTest, public ::testing::WithParamInterface<ServerOptions> {};

TEST_P(SlowReaderTest, IsCutOff) {
  start(GetParam());
  const RawSocket socket = connect();
  socket.write(kHold);
  const Responder responder = held();
  responder.begin_stream();
  // More than the kernel's buffers take.
  for (int i = 0; i < 64; ++i) responder.write(std::string(1 << 20, 'x'));
  wait_until([&] { return responder.disconnected(); });
}

INSTANTIATE_TEST_SUITE_P(ByBytesAndByTime, SlowReaderTest,
                         ::testing::Values(ServerOptions{.max_unsent_bytes = 1000, .write_timeout = 10 * kPatience},
                                           ServerOptions{.max_unsent_bytes = 1 << 30, .write_timeout = Seconds(0.01)}));

TEST_F(ServerTest, ABusyPortIsBadInput) {
  start();
  const auto second = [&] { const Server server(loop_, {.port = server_->port()}, {}); };
  EXPECT_THAT(second, ::testing::ThrowsMessage<BadInput>(HasSubstr("127.0.0.1:" + std::to_string(server_->port()))));
}

TEST(Responder, OutlivesItsServerAndLoop) {
  std::promise<Responder> held;
  std::optional<EventLoop> loop(std::in_place);
  std::optional<Server> server;
  server.emplace(*loop, ServerOptions{},
                 [&](const Request&, const Responder& responder) { held.set_value(responder); });
  const RawSocket socket = RawSocket::connect(server->port());
  socket.write(kHold);
  const Responder responder = held.get_future().get();
  server.reset();
  loop.reset();
  EXPECT_TRUE(responder.disconnected());
  responder.send({});
  EXPECT_EQ(socket.read_until(), "");
}

}  // namespace
}  // namespace noria::net
