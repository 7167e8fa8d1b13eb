#include "noria/net/server.h"

#include <openssl/crypto.h>
#include <spdlog/spdlog.h>

#include <boost/beast/http/status.hpp>
#include <optional>
#include <unordered_set>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/net/url.h"
#include "noria/net/wire.h"

namespace noria::net {
namespace {

// Closing a socket with unread input resets it, and the client may then lose our last response.
constexpr Seconds kLinger{2};
constexpr Seconds kAcceptRetry{0.1};

bool holds_key(const Headers& headers, std::string_view key) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view given = header(headers, "authorization");
  return given.size() == kScheme.size() + key.size() &&
         boost::beast::iequals(given.substr(0, kScheme.size()), kScheme) &&
         CRYPTO_memcmp(given.data() + kScheme.size(), key.data(), key.size()) == 0;
}

std::string_view path_of(std::string_view target) { return target.substr(0, target.find('?')); }

// One client's socket, on the loop's thread. It has at most one request open.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(std::shared_ptr<Server::Listener> listener, Socket socket);

  void start();
  void close();

  void send(const Response& response);
  void begin_stream(int status, const Headers& headers);
  void write_piece(const std::string& piece);
  void end_stream();

 private:
  enum class Phase { kIdle, kReading, kAnswering, kAnswered, kLingering, kClosed };

  void await_request();
  void read();
  void parse(std::string_view arrived);
  bool admitted() const;
  void dispatch();
  void refuse(int status, std::string_view message) { refuse(error_response(status, message)); }
  void refuse(const Response& response);
  void write_head(int status, const Headers& headers, std::string_view framing, std::size_t body_bytes);
  void flush();
  void finish();
  void close_after(Seconds delay);
  const ServerOptions& options() const;

  std::shared_ptr<Server::Listener> listener_;
  Socket socket_;
  Deadline read_deadline_;
  Deadline write_deadline_;
  Phase phase_ = Phase::kIdle;

  bool from_loopback_ = false;
  std::string input_;
  bool reading_ = false;
  std::optional<Parser<true>> parser_;
  bool continued_ = false;
  bool keep_alive_ = false;
  bool head_only_ = false;
  bool chunked_ = true;
  std::weak_ptr<Responder::Exchange> exchange_;

  std::string queued_;
  std::string writing_;  // The socket holds a pointer into this.
  std::size_t written_ = 0;
  bool write_pending_ = false;

  ReadBuffer landing_;
};

}  // namespace

struct Server::Listener : std::enable_shared_from_this<Listener> {
  Listener(const std::shared_ptr<LoopState>& state, ServerOptions server_options, Handler on_request)
      : loop(state),
        io(state->io),
        options(std::move(server_options)),
        handler(std::move(on_request)),
        acceptor(io),
        retry(io) {}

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
    if (!acceptor.is_open()) return;
    acceptor.async_accept([this, self = shared_from_this()](error_code error, Socket socket) {
      if (!acceptor.is_open()) return;
      if (error) {
        spdlog::warn("cannot accept a connection on port {}: {}", options.port, error.message());
        return retry.set(kAcceptRetry, [self] { self->accept(); });
      }
      std::make_shared<Connection>(self, std::move(socket))->start();
      accept();
    });
  }

  void close() {
    error_code ignored;
    std::ignore = acceptor.close(ignored);
    retry.clear();
    while (!connections.empty()) std::shared_ptr(*connections.begin())->close();
    handler = nullptr;
  }

  std::weak_ptr<LoopState> loop;
  asio::io_context& io;
  ServerOptions options;
  Handler handler;
  asio::basic_socket_acceptor<tcp, Executor> acceptor;
  Deadline retry;
  std::unordered_set<std::shared_ptr<Connection>> connections;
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

  void send(Response response) {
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

Connection::Connection(std::shared_ptr<Server::Listener> listener, Socket socket)
    : listener_(std::move(listener)),
      socket_(std::move(socket)),
      read_deadline_(listener_->io),
      write_deadline_(listener_->io) {}

const ServerOptions& Connection::options() const { return listener_->options; }

void Connection::start() {
  error_code ignored;
  std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
  from_loopback_ = socket_.remote_endpoint(ignored).address().is_loopback();
  listener_->connections.insert(shared_from_this());
  if (listener_->connections.size() <= options().max_connections) return await_request();
  refuse(503, fmt::format("the server is at its limit of {} connections", options().max_connections));
}

void Connection::close() {
  if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
  error_code ignored;
  std::ignore = socket_.close(ignored);
  read_deadline_.clear();
  write_deadline_.clear();
  listener_->connections.erase(shared_from_this());
  if (const auto exchange = exchange_.lock()) exchange->disconnect();
}

void Connection::close_after(Seconds delay) {
  read_deadline_.set(delay, [self = shared_from_this()] { self->close(); });
}

void Connection::await_request() {
  phase_ = Phase::kIdle;
  continued_ = head_only_ = false;
  parser_.emplace(options().max_header_bytes, options().max_body_bytes);
  close_after(options().idle_timeout);
  parse({});
  read();
}

void Connection::read() {
  // Requests sent ahead wait in the buffer. Past a limit they wait in the socket.
  if (reading_ || phase_ == Phase::kClosed || input_.size() > options().max_header_bytes) return;
  reading_ = true;
  socket_.async_read_some(asio::buffer(landing_),
                          [this, self = shared_from_this()](error_code error, std::size_t bytes) {
                            reading_ = false;
                            if (error) return close();
                            if (phase_ != Phase::kLingering) parse({landing_.data(), bytes});
                            read();
                          });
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
    read_deadline_.set(options().read_timeout, [this, self = shared_from_this()] {
      refuse(408, fmt::format("the request did not arrive within {:g} s", options().read_timeout.count()));
    });
  }
  if (parser_->is_header_done() && !std::exchange(continued_, true) && parser_->expects_continue) {
    queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
    flush();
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
  keep_alive_ = parser_->keep_alive();
  head_only_ = parser_->method == "HEAD";
  chunked_ = parser_->version >= 11;
  const std::string_view target = parser_->target;
  const std::string_view path = path_of(target);
  Request request{.method = std::move(parser_->method),
                  .path = std::string(path),
                  .query = parse_query(target.substr(std::min(target.size(), path.size() + 1))),
                  .headers = std::move(parser_->headers),
                  .body = std::move(parser_->body),
                  .from_loopback = from_loopback_};
  if (!options().api_key.empty()) request.headers.erase("authorization");

  const auto exchange = std::make_shared<Responder::Exchange>(listener_->loop, weak_from_this());
  exchange_ = exchange;
  try {
    listener_->handler(std::move(request), Responder(exchange));
  } catch (const std::exception& error) {
    exchange->send(error_response(error));
  }
}

void Connection::refuse(const Response& response) {
  phase_ = Phase::kAnswering;
  keep_alive_ = false;
  read_deadline_.clear();
  send(response);
}

void Connection::write_head(int status, const Headers& headers, std::string_view framing, std::size_t body_bytes) {
  queued_.reserve(kUsualHeadBytes + body_bytes);
  queued_.append("HTTP/1.1 ").append(std::to_string(status)).append(" ");
  queued_.append(std::string_view(http::obsolete_reason(http::int_to_status(status))));
  queued_.append(keep_alive_ ? "\r\nconnection: keep-alive\r\n" : "\r\nconnection: close\r\n").append(framing);
  write_headers(headers, queued_);
}

void Connection::send(const Response& response) {
  if (phase_ != Phase::kAnswering) return;
  write_head(response.status, response.headers, fmt::format("content-length: {}\r\n", response.body.size()),
             response.body.size());
  if (!head_only_) queued_ += response.body;
  phase_ = Phase::kAnswered;
  flush();
}

void Connection::begin_stream(int status, const Headers& headers) {
  if (phase_ != Phase::kAnswering) return;
  // HTTP/1.0 has no chunks. There, the end of the connection ends the body.
  keep_alive_ = keep_alive_ && chunked_;
  write_head(status, headers, chunked_ ? "transfer-encoding: chunked\r\n" : "", 0);
  flush();
}

void Connection::write_piece(const std::string& piece) {
  if (phase_ != Phase::kAnswering || piece.empty() || head_only_) return;
  if (queued_.size() > options().max_unsent_bytes) return close();
  queued_ += chunked_ ? fmt::format("{:x}\r\n{}\r\n", piece.size(), piece) : piece;
  flush();
}

void Connection::end_stream() {
  if (phase_ != Phase::kAnswering) return;
  if (chunked_ && !head_only_) queued_ += "0\r\n\r\n";
  phase_ = Phase::kAnswered;
  flush();
}

void Connection::flush() {
  if (write_pending_ || phase_ == Phase::kClosed) return;
  if (written_ == writing_.size()) {
    writing_.swap(queued_);
    std::string().swap(queued_);  // An idle connection keeps no buffer.
    written_ = 0;
  }
  if (writing_.empty()) {
    write_deadline_.clear();
    if (phase_ == Phase::kAnswered) finish();
    return;
  }
  write_pending_ = true;
  write_deadline_.set(options().write_timeout, [self = shared_from_this()] { self->close(); });
  socket_.async_write_some(asio::buffer(writing_) + written_,
                           [this, self = shared_from_this()](error_code error, std::size_t bytes) {
                             write_pending_ = false;
                             written_ += bytes;
                             error ? close() : flush();
                           });
}

void Connection::finish() {
  if (keep_alive_) return await_request();
  phase_ = Phase::kLingering;
  error_code ignored;
  std::ignore = socket_.shutdown(Socket::shutdown_send, ignored);
  input_.clear();
  close_after(kLinger);
  read();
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
