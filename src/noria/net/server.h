#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "noria/base/time.h"
#include "noria/net/event_loop.h"
#include "noria/net/message.h"

namespace noria::net {

// Carries a server's key through a gateway that takes the bearer token for itself.
inline constexpr const char* kKeyHeader = "x-noria-key";

// The right to answer one request: either send(), or begin_stream(), any number of write() and end_stream().
// Copies share that right. Any thread may call any method, none blocks, and a responder may outlive its server.
// Calls do nothing once the answer is complete or the client is gone. If the last copy is destroyed before the answer
// is complete, the client gets a 500 or a cut stream.
class Responder {
 public:
  struct Exchange;
  explicit Responder(std::shared_ptr<Exchange> exchange) : exchange_(std::move(exchange)) {}

  // On a stream that has begun, this cuts the connection, so that the client cannot take the stream for complete.
  void send(Response response) const;

  void begin_stream(int status = 200, Headers headers = {{"content-type", "text/event-stream"}}) const;
  void write(std::string piece) const;
  void end_stream() const;

  // Runs the callback once if the connection ends before the answer is complete, even if it has ended already. It runs
  // on the loop's thread, or in the server's destructor. It replaces an earlier callback, and must not hold a copy of
  // this responder.
  void on_disconnect(std::function<void()> callback) const;
  bool disconnected() const;

 private:
  std::shared_ptr<Exchange> exchange_;
};

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 0;  // 0 takes a free port.
  // If set, every route but /health and /ping demands it, as a bearer token or in kKeyHeader, or answers 401. The
  // handler never sees it.
  std::string api_key{};
  std::size_t max_header_bytes = 32 << 10;  // Past it: 431.
  std::size_t max_body_bytes = 64 << 20;    // Past it: 413.
  std::size_t max_unsent_bytes = 16 << 20;  // A stream whose reader falls this far behind is cut.
  // Lower where the open-file limit demands it, since files keep a share of that. A connection past it gets one
  // answer, which for a generation is busy_response(). While 16 such are open, further ones wait to be accepted.
  std::size_t max_connections = 16384;
  Seconds idle_timeout{75};   // Between requests.
  Seconds read_timeout{60};   // From a request's first byte to its last. Past it: 408.
  Seconds write_timeout{60};  // While the client accepts no bytes.
};

// An HTTP/1.1 server with keep-alive. It accepts connections from construction until destruction, which disconnects
// the open requests. The handler is never called after that.
class Server {
 public:
  // Runs on the loop's thread. An exception is answered as error_response() in api.h says.
  using Handler = std::function<void(Request, Responder)>;

  // Throws BadInput, naming host and port, if it cannot listen there.
  Server(EventLoop& loop, ServerOptions options, Handler handler);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  int port() const;
  std::string url() const;  // http://HOST:PORT

  struct Listener;

 private:
  EventLoop& loop_;
  std::shared_ptr<Listener> listener_;
};

}  // namespace noria::net
