#include "noria/net/server.h"

#include <openssl/crypto.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <boost/beast/http/status.hpp>
#include <optional>
#include <unordered_set>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/net/late_answer.h"
#include "noria/net/open_files.h"
#include "noria/net/url.h"
#include "noria/net/wire.h"

namespace noria::net {
namespace {

// Closing a socket with unread input resets it, and the client may then lose our last response.
constexpr Seconds kLinger{2};
constexpr Seconds kAcceptRetry{0.1};
constexpr Seconds kFastestHeartbeat{0.01};
// Past max_connections, so that a full server still answers probes, and can tell its clients to wait.
constexpr std::size_t kSurplusConnections = 16;

// A quarter of the descriptors stay free for the bucket and the logs, and at a low limit up to half.
std::size_t room_for_connections() {
  const std::size_t available = free_descriptors();
  const std::size_t for_files = std::max(available / 4, std::min<std::size_t>(available / 2, 64));
  return std::max(available - for_files, kSurplusConnections + 1) - kSurplusConnections;
}

bool holds_key(const Headers& headers, std::string_view key) {
  constexpr std::string_view kScheme = "Bearer ";
  const auto is_key = [&](std::string_view given) {
    return given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
  };
  const std::string_view bearer = header(headers, "authorization");
  return (boost::beast::iequals(bearer.substr(0, kScheme.size()), kScheme) && is_key(bearer.substr(kScheme.size()))) ||
         is_key(header(headers, kKeyHeader));
}

std::string_view path_of(std::string_view target) { return target.substr(0, target.find('?')); }

// One client's socket, on the loop's thread. It has at most one request open.
class Connection : public Link::Owner, public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(std::shared_ptr<Server::Listener> listener);

  void start(Socket socket);
  void close();

  void send(const Response& response);
  void begin_stream(int status, const Headers& headers);
  void write_piece(const std::string& piece);
  void end_stream();

 private:
  enum class Phase { kIdle, kReading, kAnswering, kAnswered, kLingering, kClosed };

  void received(std::string_view bytes) override;
  void sent_more() override;
  void lost(error_code /*error*/) override { close(); }

  void await_request();
  void parse(std::string_view arrived);
  bool admitted() const;
  void dispatch();
  void beat_later(Seconds interval);
  void refuse(int status, std::string_view message) { refuse(error_response(status, message)); }
  void refuse(const Response& response);
  std::string head(int status, const Headers& headers, std::optional<std::size_t> body_bytes) const;
  void write(std::string_view first, std::string_view second = {});
  void finish();
  void close_after(Deadline& deadline, Seconds delay);
  const ServerOptions& options() const;

  std::shared_ptr<Server::Listener> listener_;
  Link link_;
  Deadline read_deadline_;
  Deadline write_deadline_;
  Phase phase_ = Phase::kIdle;
  bool from_loopback_ = false;
  bool surplus_ = false;

  std::string input_;
  std::optional<Parser<true>> parser_;
  bool continued_ = false;
  bool keep_alive_ = false;
  bool head_only_ = false;
  bool chunked_ = true;
  bool is_late_ = false;  // See late_answer.h.
  std::weak_ptr<Responder::Exchange> exchange_;
};

}  // namespace

struct Server::Listener : std::enable_shared_from_this<Listener> {
  Listener(const std::shared_ptr<LoopState>& state, ServerOptions server_options, Handler on_request)
      : loop(state),
        io(state->io),
        poller(state->poller),
        options(std::move(server_options)),
        handler(std::move(on_request)),
        acceptor(io),
        retry(io) {
    options.max_connections = std::min(options.max_connections, room_for_connections());
  }

  void listen() {
    check_token("the API key", options.api_key);
    if (options.port < 0 || options.port > 65535)
      throw BadInput("cannot listen on {}:{}: a port is from 0 to 65535", options.host, options.port);
    // The resolver would take an empty host for every interface.
    if (options.host.empty()) throw BadInput("the host to listen on is empty");
    try {
      const tcp::endpoint endpoint =
          *tcp::resolver(io)
               .resolve(options.host, std::to_string(options.port), tcp::resolver::numeric_service)
               .begin();
      acceptor.open(endpoint.protocol());
      acceptor.set_option(tcp::acceptor::reuse_address(true));
      acceptor.bind(endpoint);
      acceptor.listen();
      options.port = acceptor.local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      throw BadInput("cannot listen on {}:{}: {}", options.host, options.port, error.code().message());
    }
  }

  void accept() {
    full = connections.size() >= options.max_connections + kSurplusConnections;
    if (full || !acceptor.is_open()) return;
    acceptor.async_accept([this, self = shared_from_this()](error_code error, Socket socket) {
      if (!acceptor.is_open()) return;
      if (error) {
        spdlog::warn("cannot accept a connection on port {}: {}", options.port, error.message());
        return retry.set(kAcceptRetry, [this] { accept(); });
      }
      std::make_shared<Connection>(self)->start(std::move(socket));
      accept();
    });
  }

  void remove(const std::shared_ptr<Connection>& connection) {
    connections.erase(connection);
    if (full) accept();
  }

  bool past_limit() const { return connections.size() > options.max_connections; }

  void close() {
    error_code ignored;
    std::ignore = acceptor.close(ignored);
    retry.clear();
    while (!connections.empty()) std::shared_ptr(*connections.begin())->close();
    handler = nullptr;
  }

  std::weak_ptr<LoopState> loop;
  asio::io_context& io;
  Poller& poller;
  ServerOptions options;
  Handler handler;
  asio::basic_socket_acceptor<tcp, Executor> acceptor;
  Deadline retry;
  std::unordered_set<std::shared_ptr<Connection>> connections;
  bool full = false;  // Nothing is accepted until a connection closes.
};

// Carries an answer from any thread to the connection, and the news of a disconnect the other way.
struct Responder::Exchange {
  enum class Phase { kOpen, kStreaming, kComplete, kDisconnected };

  Exchange(std::weak_ptr<LoopState> state, std::weak_ptr<Connection> client)
      : loop(std::move(state)), connection(std::move(client)) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() {
    if (phase < Phase::kComplete) send(error_response(500, "the request was dropped without an answer"));
  }

  // Does nothing unless the phase is `from`.
  template <class Action>
  void advance(Phase from, Phase to, Action action) {
    std::function<void()> released_after_unlock;
    const std::lock_guard lock(mutex);
    if (phase != from) return;
    phase = to;
    if (to == Phase::kComplete) released_after_unlock.swap(on_disconnect);
    post([client = connection, action = std::move(action)] {
      if (const auto open = client.lock()) action(*open);
    });
  }

  bool complete_if_open() {
    std::function<void()> released_after_unlock;
    const std::lock_guard lock(mutex);
    if (phase != Phase::kOpen) return false;
    phase = Phase::kComplete;
    released_after_unlock.swap(on_disconnect);
    return true;
  }

  void send(Response response) {
    // Nothing can have been posted before it, so the loop's own thread need not go through the queue.
    if (const auto running = loop.lock(); running && running->is_this_thread() && complete_if_open()) {
      if (const auto open = connection.lock()) open->send(response);
      return;
    }
    advance(Phase::kOpen, Phase::kComplete, [response = std::move(response)](Connection& c) { c.send(response); });
    advance(Phase::kStreaming, Phase::kComplete, [](Connection& c) { c.close(); });
  }

  void disconnect() {
    std::function<void()> callback;
    {
      const std::lock_guard lock(mutex);
      if (phase >= Phase::kComplete) return;
      phase = Phase::kDisconnected;
      callback.swap(on_disconnect);
    }
    if (callback) callback();
  }

  void post(EventLoop::Task task) const {
    if (const auto running = loop.lock()) running->post(std::move(task));
  }

  const std::weak_ptr<LoopState> loop;
  const std::weak_ptr<Connection> connection;
  std::mutex mutex;
  Phase phase = Phase::kOpen;
  std::function<void()> on_disconnect;
};

namespace {

Connection::Connection(std::shared_ptr<Server::Listener> listener)
    : listener_(std::move(listener)), read_deadline_(listener_->io), write_deadline_(listener_->io) {}

const ServerOptions& Connection::options() const { return listener_->options; }

void Connection::start(Socket socket) {
  error_code ignored;
  std::ignore = socket.set_option(tcp::no_delay(true), ignored);
  from_loopback_ = socket.remote_endpoint(ignored).address().is_loopback();
  link_.open(listener_->poller, socket.release(), weak_from_this());
  listener_->connections.insert(shared_from_this());
  surplus_ = listener_->past_limit();
  await_request();
}

void Connection::close() {
  if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
  const auto self = shared_from_this();
  link_.close();
  read_deadline_.clear();
  write_deadline_.clear();
  listener_->remove(self);
  if (const auto exchange = exchange_.lock()) exchange->disconnect();
}

void Connection::close_after(Deadline& deadline, Seconds delay) {
  deadline.set(delay, [this] { close(); });
}

void Connection::await_request() {
  phase_ = Phase::kIdle;
  continued_ = head_only_ = is_late_ = false;
  parser_.emplace(options().max_header_bytes, options().max_body_bytes);
  close_after(read_deadline_, options().idle_timeout);
  // Later, because the handler must not run inside a call to a responder.
  if (!input_.empty()) asio::post(listener_->io, [self = shared_from_this()] { self->received({}); });
}

void Connection::received(std::string_view bytes) {
  if (phase_ >= Phase::kLingering) return;
  parse(bytes);
  // Requests sent ahead wait in the buffer. Past a limit they wait in the socket.
  link_.hold_input(input_.size() > options().max_header_bytes);
}

void Connection::parse(std::string_view arrived) {
  if (phase_ > Phase::kReading) input_ += arrived;
  if (phase_ > Phase::kReading || (input_.empty() && arrived.empty())) return;
  const error_code error = parser_->feed(input_, arrived);
  if (error == http::error::body_limit)
    return refuse(413, fmt::format("the body is larger than {} bytes", options().max_body_bytes));
  if (error == http::error::header_limit)
    return refuse(431, fmt::format("the headers are larger than {} bytes", options().max_header_bytes));
  if (error) return refuse(400, fmt::format("the request is not valid HTTP: {}", error.message()));
  // Before the body, so that a stranger cannot make the server hold one.
  if (parser_->is_header_done() && !admitted()) {
    Response unauthorized = json_response(R"({"error":"Unauthorized"})", 401);
    unauthorized.headers.emplace("www-authenticate", "Bearer");
    return refuse(unauthorized);
  }
  if (parser_->is_done()) return dispatch();

  if (std::exchange(phase_, Phase::kReading) == Phase::kIdle) {
    read_deadline_.set(options().read_timeout, [this] {
      refuse(408, fmt::format("the request did not arrive within {:g} s", options().read_timeout.count()));
    });
  }
  if (parser_->is_header_done() && !std::exchange(continued_, true) && parser_->expects_continue) {
    write("HTTP/1.1 100 Continue\r\n\r\n");
  }
}

bool Connection::admitted() const {
  if (options().api_key.empty()) return true;
  const std::string_view path = path_of(parser_->target);
  return path == "/health" || path == "/ping" || holds_key(parser_->headers, options().api_key);
}

void Connection::dispatch() {
  phase_ = Phase::kAnswering;
  read_deadline_.clear();
  surplus_ = surplus_ && listener_->past_limit();
  keep_alive_ = parser_->keep_alive() && !surplus_;
  head_only_ = parser_->method == "HEAD";
  chunked_ = parser_->version >= 11;
  const std::string_view target = parser_->target;
  const std::string_view path = path_of(target);
  if (surplus_ && is_generation(path))
    return send(busy_response(fmt::format("the server is at its limit of {} connections", options().max_connections)));
  Request request{.method = std::move(parser_->method),
                  .path = std::string(path),
                  .query = parse_query(target.substr(std::min(target.size(), path.size() + 1))),
                  .headers = std::move(parser_->headers),
                  .body = std::move(parser_->body),
                  .from_loopback = from_loopback_};
  if (!options().api_key.empty()) {
    for (const char* name : {"authorization", kKeyHeader}) request.headers.erase(name);
  }
  if (const auto asked = request.headers.find(kHeartbeatHeader); asked != request.headers.end()) {
    if (const auto interval_ms = parse_whole<std::uint32_t>(asked->second); interval_ms && chunked_ && !head_only_)
      beat_later(std::max<Seconds>(std::chrono::milliseconds(*interval_ms), kFastestHeartbeat));
    request.headers.erase(asked);
  }

  const auto exchange = std::make_shared<Responder::Exchange>(listener_->loop, weak_from_this());
  exchange_ = exchange;
  try {
    listener_->handler(std::move(request), Responder(exchange));
  } catch (const std::exception& error) {
    exchange->send(error_response(error));
  }
}

// The deadline for reading is free until the answer begins.
void Connection::beat_later(Seconds interval) {
  read_deadline_.set(interval, [this, interval] {
    const auto self = shared_from_this();
    if (!std::exchange(is_late_, true)) write(head(200, late_answer_headers(), std::nullopt));
    write_piece("\n");
    if (phase_ == Phase::kAnswering) beat_later(interval);
  });
}

void Connection::refuse(const Response& response) {
  phase_ = Phase::kAnswering;
  keep_alive_ = false;
  read_deadline_.clear();
  send(response);
}

std::string Connection::head(int status, const Headers& headers, std::optional<std::size_t> body_bytes) const {
  std::string text;
  text.reserve(kUsualHeadBytes);
  text.append("HTTP/1.1 ").append(std::to_string(status)).append(" ");
  text.append(std::string_view(http::obsolete_reason(http::int_to_status(status))));
  text.append(keep_alive_ ? "\r\nconnection: keep-alive\r\n" : "\r\nconnection: close\r\n");
  if (body_bytes) {
    text.append("content-length: ").append(std::to_string(*body_bytes)).append("\r\n");
  } else if (chunked_) {
    text.append("transfer-encoding: chunked\r\n");
  }
  write_headers(headers, text);
  return text;
}

void Connection::send(const Response& response) {
  if (phase_ != Phase::kAnswering) return;
  read_deadline_.clear();
  if (is_late_) {
    write_piece(late_status_line(response.status, response.headers) + response.body);
    return end_stream();
  }
  phase_ = Phase::kAnswered;
  write(head(response.status, response.headers, response.body.size()), head_only_ ? std::string_view() : response.body);
}

void Connection::begin_stream(int status, const Headers& headers) {
  if (phase_ != Phase::kAnswering) return;
  read_deadline_.clear();
  if (is_late_) return write_piece(late_status_line(status, headers));
  // HTTP/1.0 has no chunks. There, the end of the connection ends the body.
  keep_alive_ = keep_alive_ && chunked_;
  write(head(status, headers, std::nullopt));
}

void Connection::write_piece(const std::string& piece) {
  if (phase_ != Phase::kAnswering || piece.empty() || head_only_) return;
  if (link_.unsent() > options().max_unsent_bytes) return close();
  write(chunked_ ? fmt::format("{:x}\r\n{}\r\n", piece.size(), piece) : piece);
}

void Connection::end_stream() {
  if (phase_ != Phase::kAnswering) return;
  phase_ = Phase::kAnswered;
  write(chunked_ && !head_only_ ? "0\r\n\r\n" : "");
}

void Connection::write(std::string_view first, std::string_view second) {
  const bool stalled = link_.unsent() > 0;
  link_.write(first, second);
  if (!stalled) sent_more();
}

void Connection::sent_more() {
  if (link_.unsent() > 0) return close_after(write_deadline_, options().write_timeout);
  write_deadline_.clear();
  if (phase_ == Phase::kAnswered) finish();
}

void Connection::finish() {
  if (keep_alive_) return await_request();
  phase_ = Phase::kLingering;
  link_.end_output();
  input_.clear();
  link_.hold_input(false);
  close_after(read_deadline_, kLinger);
}

}  // namespace

void Responder::send(Response response) const { exchange_->send(std::move(response)); }

void Responder::begin_stream(int status, Headers headers) const {
  exchange_->advance(Exchange::Phase::kOpen, Exchange::Phase::kStreaming,
                     [status, headers = std::move(headers)](Connection& c) { c.begin_stream(status, headers); });
}

void Responder::write(std::string piece) const {
  exchange_->advance(Exchange::Phase::kStreaming, Exchange::Phase::kStreaming,
                     [piece = std::move(piece)](Connection& c) { c.write_piece(piece); });
}

void Responder::end_stream() const {
  exchange_->advance(Exchange::Phase::kStreaming, Exchange::Phase::kComplete, [](Connection& c) { c.end_stream(); });
}

void Responder::on_disconnect(std::function<void()> callback) const {
  const std::lock_guard lock(exchange_->mutex);
  if (exchange_->phase == Exchange::Phase::kDisconnected) {
    exchange_->post(std::move(callback));
  } else if (exchange_->phase != Exchange::Phase::kComplete) {
    exchange_->on_disconnect.swap(callback);
  }
}

bool Responder::disconnected() const {
  const std::lock_guard lock(exchange_->mutex);
  return exchange_->phase == Exchange::Phase::kDisconnected;
}

Server::Server(EventLoop& loop, ServerOptions options, Handler handler)
    : loop_(loop), listener_(std::make_shared<Listener>(loop.state_, std::move(options), std::move(handler))) {
  listener_->listen();
  loop_.post([listener = listener_] { listener->accept(); });
}

Server::~Server() {
  loop_.run([this] { listener_->close(); });
}

int Server::port() const { return listener_->options.port; }

std::string Server::url() const {
  return Url{.host = listener_->options.host, .port = static_cast<std::uint16_t>(port())}.str();
}

}  // namespace noria::net
