#include "noria/net/client.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <semaphore>

#include "net/raw_socket.h"
#include "noria/base/error.h"
#include "noria/net/server.h"
#include "support/wait.h"

namespace noria::net {
namespace {

using noria::testing::kPatience;
using noria::testing::RawSocket;
using noria::testing::wait_until;
using ::testing::HasSubstr;

constexpr std::string_view kEndOfHead = "\r\n\r\n";
constexpr std::string_view kOk = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

class ClientTest : public ::testing::Test {
 protected:
  std::future<Reply> send(Seconds timeout = kPatience, Client::OnPiece on_piece = {}) {
    const auto promise = std::make_shared<std::promise<Reply>>();
    auto reply = promise->get_future();
    call_ =
        client_.send(url_, {}, timeout, [promise](Reply r) { promise->set_value(std::move(r)); }, std::move(on_piece));
    return reply;
  }

  static void answer(const RawSocket& peer, std::string_view response) {
    peer.read_until(kEndOfHead);
    peer.write(response);
  }

  const RawSocket listener_ = RawSocket::listen();
  const Url url_{.host = "127.0.0.1", .port = static_cast<std::uint16_t>(listener_.port())};
  EventLoop loop_;
  Client client_{loop_, {.max_body_bytes = 1 << 20}};
  Client::CallId call_ = 0;
};

TEST_F(ClientTest, ReusesAConnectionAndSurvivesItsClose) {
  std::future<Reply> reply = send();
  {
    const RawSocket peer = listener_.accept();
    answer(peer, kOk);
    EXPECT_TRUE(reply.get().ok());
    reply = send();
    EXPECT_THAT(peer.read_until(kEndOfHead), HasSubstr("GET / HTTP/1.1"));
  }
  answer(listener_.accept(), kOk);
  EXPECT_EQ(reply.get().response.body, "ok");
}

TEST_F(ClientTest, AtItsLimitAnIdleConnectionMakesWayForOneToAnotherServer) {
  Client client(loop_, {.max_connections = 2});
  std::counting_semaphore<2> answered(0);
  const auto count = [&](const Reply&) { answered.release(); };
  client.send(url_, {}, kPatience, count);
  const RawSocket oldest = listener_.accept();
  client.send(url_, {}, kPatience, count);
  const RawSocket newest = listener_.accept();
  answer(oldest, kOk);
  answered.acquire();
  answer(newest, kOk);
  answered.acquire();
  const RawSocket other = RawSocket::listen();
  client.send({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(other.port())}, {}, kPatience,
              [](const Reply&) {});
  EXPECT_EQ(oldest.read_until(), "");
}

TEST_F(ClientTest, ACutResponseIsAFailure) {
  auto reply = send();
  answer(listener_.accept(), "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nok");
  EXPECT_THAT(reply.get().failure, HasSubstr("closed inside the response"));
}

TEST_F(ClientTest, AnOversizedResponseIsAFailure) {
  auto reply = send();
  answer(listener_.accept(), "HTTP/1.1 200 OK\r\nContent-Length: 2000000\r\n\r\n");
  EXPECT_THAT(reply.get().failure, HasSubstr("limit"));
}

TEST_F(ClientTest, ReadsPastAnInterimResponseToABodyEndedByClose) {
  auto reply = send();
  answer(listener_.accept(), "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\nall");
  EXPECT_EQ(reply.get().response.body, "all");
}

TEST_F(ClientTest, ASilentServerTimesOut) { EXPECT_TRUE(send(Seconds(0.01)).get().timed_out); }

TEST_F(ClientTest, CancellingClosesTheConnectionWithoutACallback) {
  auto reply = send();
  const RawSocket peer = listener_.accept();
  peer.read_until(kEndOfHead);
  client_.cancel(call_);
  EXPECT_EQ(peer.read_until(), "");
  EXPECT_THROW(reply.get(), std::future_error);
}

TEST_F(ClientTest, PassesEventsOnAsTheyArrive) {
  std::atomic<std::size_t> bytes = 0;
  auto reply = send(kPatience, [&](const Response&, const std::string& piece) { bytes += piece.size(); });
  const RawSocket peer = listener_.accept();
  answer(peer, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n");
  wait_until([&] { return bytes == 3; });
  peer.write("4\r\nmore\r\n0\r\n\r\n");
  EXPECT_TRUE(reply.get().ok());
  EXPECT_EQ(bytes, 7);
}

TEST_F(ClientTest, CarriesALargeBodyBothWaysToANamedHost) {
  std::optional<Server> server;
  server.emplace(loop_, ServerOptions{}, [](const Request& request, const Responder& responder) {
    responder.send(text_response(request.path + request.body));
  });
  const Url url{.host = "localhost", .port = static_cast<std::uint16_t>(server->port()), .prefix = "/under"};
  const std::string body(900'000, 'x');
  EXPECT_TRUE(client_.fetch(url, json_request("/echo", body), kPatience).body == "/under/echo" + body);
  server.reset();
  EXPECT_THAT([&] { client_.fetch(url, {}, kPatience); }, ::testing::ThrowsMessage<Retryable>(HasSubstr(url.str())));
}

}  // namespace
}  // namespace noria::net
