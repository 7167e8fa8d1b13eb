#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "noria/base/time.h"
#include "noria/net/event_loop.h"
#include "noria/net/message.h"
#include "noria/net/url.h"

namespace noria::net {

struct Reply {
  Response response{};
  std::string failure{};  // Why no whole response arrived. Empty if one did, whatever its status.
  bool timed_out = false;

  bool ok() const { return failure.empty() && response.status == 200; }
};

struct ClientOptions {
  Seconds connect_timeout{10};
  Seconds idle_timeout{60};
  std::size_t max_idle_connections = 1024;  // For each server.
  std::size_t max_connections = SIZE_MAX;   // To all servers. At this many, an idle one makes way for each new one.
  std::size_t max_body_bytes = 256 << 20;
  // A server of Noria's sends a byte this often while it works on an answer, so that no gateway cuts it. 0 is never.
  Seconds heartbeat_interval{0};
  // Called on the loop when a server ends the last connection to it, as one does that restarts.
  std::function<void(const Url& server)> on_hang_up{};
};

// An HTTP/1.1 client, with verified TLS for https://, that reuses connections, and opens one for each concurrent call.
// If a reused connection ends before the first byte of the response, as when it meets the server's idle close, the
// request is sent once more on a new one. Callbacks run on the loop's thread, never inside send() or after destruction.
// Other threads may call it too, and then wait for the loop, so they must not hold a lock that a callback takes.
class Client {
 public:
  using CallId = std::uint64_t;
  using OnReply = std::function<void(Reply)>;
  using OnPiece = std::function<void(const Response& head, std::string piece)>;

  explicit Client(EventLoop& loop, ClientOptions options = {});
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  // The timeout covers the whole call. With on_piece, the body of a text/event-stream response goes there as it
  // arrives, and on_reply then reports how the stream ended.
  CallId send(const Url& server, const Request& request, Seconds timeout, OnReply on_reply, OnPiece on_piece = {});

  // As send(), without a copy of the body, which must therefore stay as it is until the call has ended. For the
  // loop's thread only.
  CallId send_borrowed(const Url& server, const Request& request, Seconds timeout, OnReply on_reply, OnPiece on_piece);

  // Closes the call's connection, which tells the server to stop. No callback follows. A finished call is ignored.
  void cancel(CallId call);

  // Sends and waits. Throws Retryable if no whole response arrives. Not for the loop's own thread.
  Response fetch(const Url& server, const Request& request, Seconds timeout);

  struct Pool;

 private:
  EventLoop& loop_;
  std::shared_ptr<Pool> pool_;
};

}  // namespace noria::net
