#include "noria/net/server.h"

#include <spdlog/spdlog.h>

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
  void parse();
  void dispatch();
  void refuse(int status, std::string_view message);
  void write_head(int status, const Headers& headers, std::string_view framing);
  void flush();
  void finish();
  void close_after(Seconds delay);
  const ServerOptions& options() const;

  std::shared_ptr<Server::Listener> listener_;
  Socket socket_;
  Deadline read_deadline_;
  Deadline write_deadline_;
  Phase phase_ = Phase::kIdle;

  ReadBuffer landing_;
  std::string input_;
  bool reading_ = false;
  std::optional<http::request_parser<http::string_body>> parser_;
  bool continued_ = false;
  bool keep_alive_ = false;
  bool head_only_ = false;
  bool chunked_ = true;
  std::weak_ptr<Responder::Exchange> exchange_;

  std::string queued_;
  std::string writing_;  // The socket holds a pointer into this.
  std::size_t written_ = 0;
  bool write_pending_ = false;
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
  parser_.emplace();
  parser_->header_limit(options().max_header_bytes);
  parser_->body_limit(options().max_body_bytes);
  close_after(options().idle_timeout);
  parse();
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
                            if (phase_ != Phase::kLingering) input_.append(landing_.data(), bytes);
                            parse();
                            read();
                          });
}

void Connection::parse() {
  if (input_.empty() || phase_ > Phase::kReading) return;
  const error_code error = feed(*parser_, input_, options().max_header_bytes);
  if (error == http::error::body_limit)
    return refuse(413, fmt::format("the body is larger than {} bytes", options().max_body_bytes));
  if (error == http::error::header_limit)
    return refuse(431, fmt::format("the headers are larger than {} bytes", options().max_header_bytes));
  if (error) return refuse(400, fmt::format("the request is not valid HTTP: {}", error.message()));
  if (parser_->is_done()) return dispatch();

  if (std::exchange(phase_, Phase::kReading) == Phase::kIdle) {
    read_deadline_.set(options().read_timeout, [this, self = shared_from_this()] {
      refuse(408, fmt::format("the request did not arrive within {:g} s", options().read_timeout.count()));
    });
  }
  if (parser_->is_header_done() && !std::exchange(continued_, true) &&
      boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
    queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
    flush();
  }
}

void Connection::dispatch() {
  phase_ = Phase::kAnswering;
  read_deadline_.clear();
  auto message = parser_->release();
  keep_alive_ = message.keep_alive();
  head_only_ = message.method() == http::verb::head;
  chunked_ = message.version() >= 11;
  const std::string_view target = message.target();
  const std::string_view path = target.substr(0, target.find('?'));
  Request request{.method = std::string(message.method_string()),
                  .path = std::string(path),
                  .query = parse_query(target.substr(std::min(target.size(), path.size() + 1))),
                  .headers = read_headers(message),
                  .body = std::move(message.body())};

  const auto exchange = std::make_shared<Responder::Exchange>(listener_->loop, weak_from_this());
  exchange_ = exchange;
  try {
    listener_->handler(std::move(request), Responder(exchange));
  } catch (const std::exception& error) {
    exchange->send(error_response(error));
  }
}

void Connection::refuse(int status, std::string_view message) {
  phase_ = Phase::kAnswering;
  keep_alive_ = false;
  read_deadline_.clear();
  send(error_response(status, message));
}

void Connection::write_head(int status, const Headers& headers, std::string_view framing) {
  const std::string_view reason = http::obsolete_reason(http::int_to_status(status));
  queued_ += fmt::format("HTTP/1.1 {} {}\r\nconnection: {}\r\n{}", status, reason, keep_alive_ ? "keep-alive" : "close",
                         framing);
  write_headers(headers, queued_);
}

void Connection::send(const Response& response) {
  if (phase_ != Phase::kAnswering) return;
  write_head(response.status, response.headers, fmt::format("content-length: {}\r\n", response.body.size()));
  if (!head_only_) queued_ += response.body;
  phase_ = Phase::kAnswered;
  flush();
}

void Connection::begin_stream(int status, const Headers& headers) {
  if (phase_ != Phase::kAnswering) return;
  // HTTP/1.0 has no chunks. There, the end of the connection ends the body.
  keep_alive_ = keep_alive_ && chunked_;
  write_head(status, headers, chunked_ ? "transfer-encoding: chunked\r\n" : "");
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
    writing_ = std::exchange(queued_, {});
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
