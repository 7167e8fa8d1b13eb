#include "noria/net/client.h"

#include <boost/asio/connect.hpp>
#include <boost/asio/write.hpp>
#include <future>
#include <list>
#include <optional>
#include <unordered_map>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/tls.h"
#include "noria/net/wire.h"

namespace noria::net {
namespace {

constexpr std::size_t kMaxHeaderBytes = 64 << 10;

class Connection;

// The connections to one scheme, host and port.
struct Origin {
  Url url;
  std::list<std::shared_ptr<Connection>> idle{};
  std::size_t established = 0;
};

struct Call {
  Call(asio::io_context& io, Client::CallId call_id, Url url, Origin& to)
      : id(call_id), server(std::move(url)), origin(to), deadline(io) {}

  Client::CallId id;
  Url server;
  Origin& origin;
  std::string request;
  bool head_only = false;
  Client::OnReply on_reply;
  Client::OnPiece on_piece;
  Deadline deadline;
  std::weak_ptr<Connection> connection;
};

// A socket to one server, on the loop's thread. It carries one call or waits in the pool.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(std::shared_ptr<Client::Pool> pool, Origin& origin);

  void carry(std::shared_ptr<Call> call);
  void close();

 private:
  using Idle = std::list<std::shared_ptr<Connection>>;

  void connect();
  void connect_to(const std::vector<tcp::endpoint>& endpoints);
  void secure();
  void begin();
  void write();
  void read();
  void await_response();
  void parse(std::string_view arrived);
  void complete();
  void lost(error_code error);
  void fail(std::string_view cause);
  void rest();
  void leave_pool();

  std::shared_ptr<Client::Pool> pool_;
  Origin& origin_;
  Socket socket_;
  std::optional<TlsStream> tls_;
  Deadline deadline_;
  std::optional<Idle::iterator> place_in_pool_;
  bool established_ = false;
  bool reused_ = false;
  bool writing_ = false;

  std::shared_ptr<Call> call_;
  std::string input_;
  bool answer_begun_ = false;
  std::optional<Parser<false>> parser_;
  std::optional<Response> head_;
  ReadBuffer landing_;
};

std::string serialize(const Url& server, const Request& request) {
  std::string host = server.authority();
  // Some gateways match the header against a bare name.
  if (server.port == (server.tls ? 443 : 80)) host.resize(host.rfind(':'));
  std::string text;
  text.reserve(kUsualHeadBytes + request.body.size());
  text.append(request.method).append(" ").append(server.prefix).append(request.path);
  text.append(format_query(request.query)).append(" HTTP/1.1\r\nhost: ").append(host).append("\r\n");
  if (!request.body.empty() || (request.method != "GET" && request.method != "HEAD"))
    text.append("content-length: ").append(std::to_string(request.body.size())).append("\r\n");
  write_headers(request.headers, text);
  text += request.body;
  return text;
}

}  // namespace

struct Client::Pool : std::enable_shared_from_this<Pool> {
  Pool(asio::io_context& context, ClientOptions client_options) : io(context), options(std::move(client_options)) {}

  void start(const std::shared_ptr<Call>& call, Seconds timeout) {
    calls.emplace(call->id, call);
    call->deadline.set(timeout, [self = shared_from_this(), call, timeout] {
      if (const auto connection = call->connection.lock()) connection->close();
      self->finish(*call,
                   {.failure = fmt::format("{} did not answer within {:g} s", call->server.str(), timeout.count()),
                    .timed_out = true});
    });
    const auto& waiting = call->origin.idle;
    // The connection used last is the least likely to have been closed.
    waiting.empty() ? start_fresh(call) : std::shared_ptr(waiting.back())->carry(call);
  }

  void start_fresh(const std::shared_ptr<Call>& call) {
    std::make_shared<Connection>(shared_from_this(), call->origin)->carry(call);
  }

  // The caller keeps the call alive.
  void finish(Call& call, Reply reply) {
    const OnReply on_reply = std::move(call.on_reply);
    forget(call);
    on_reply(std::move(reply));
  }

  void cancel(CallId id) {
    const auto found = calls.find(id);
    if (found == calls.end()) return;
    const auto call = found->second;
    if (const auto connection = call->connection.lock()) connection->close();
    forget(*call);
  }

  void forget(Call& call) {
    call.deadline.clear();
    call.on_reply = nullptr;
    call.on_piece = nullptr;
    calls.erase(call.id);
  }

  void close() {
    options.on_hang_up = nullptr;
    while (!calls.empty()) cancel(calls.begin()->first);
    for (auto& [name, origin] : origins) {
      while (!origin.idle.empty()) std::shared_ptr(origin.idle.back())->close();
    }
  }

  asio::io_context& io;
  ClientOptions options;
  CallId last_id = 0;
  std::unordered_map<CallId, std::shared_ptr<Call>> calls;
  std::unordered_map<std::string, Origin> origins;
  TlsStream::Context tls_context;
};

namespace {

Connection::Connection(std::shared_ptr<Client::Pool> pool, Origin& origin)
    : pool_(std::move(pool)), origin_(origin), socket_(pool_->io), deadline_(pool_->io) {}

void Connection::carry(std::shared_ptr<Call> call) {
  reused_ = place_in_pool_.has_value();
  leave_pool();
  call_ = std::move(call);
  call_->connection = weak_from_this();
  answer_begun_ = false;
  await_response();
  reused_ ? write() : connect();
}

void Connection::close() {
  error_code ignored;
  std::ignore = socket_.close(ignored);
  call_.reset();
  if (std::exchange(established_, false)) --origin_.established;
  leave_pool();
}

void Connection::leave_pool() {
  deadline_.clear();
  if (place_in_pool_) origin_.idle.erase(*std::exchange(place_in_pool_, std::nullopt));
}

void Connection::connect() {
  deadline_.set(pool_->options.connect_timeout, [this, self = shared_from_this()] {
    fail(fmt::format("no connection within {:g} s", pool_->options.connect_timeout.count()));
  });
  const Url& server = call_->server;
  error_code is_a_name;
  const auto address = asio::ip::make_address(server.host, is_a_name);
  if (!is_a_name) return connect_to({{address, server.port}});

  const auto resolver = std::make_shared<asio::ip::basic_resolver<tcp, Executor>>(pool_->io);
  resolver->async_resolve(
      server.host, std::to_string(server.port), tcp::resolver::numeric_service,
      [this, self = shared_from_this(), resolver](error_code error, const tcp::resolver::results_type& found) {
        if (!call_) return;
        error ? fail(error.message()) : connect_to({found.begin(), found.end()});
      });
}

void Connection::connect_to(const std::vector<tcp::endpoint>& endpoints) {
  asio::async_connect(socket_, endpoints, [this, self = shared_from_this()](error_code error, const tcp::endpoint&) {
    if (!call_) return;
    if (error) return fail(error.message());
    std::ignore = socket_.set_option(tcp::no_delay(true), error);
    origin_.url.tls ? secure() : begin();
  });
}

void Connection::secure() {
  if (!pool_->tls_context) pool_->tls_context = TlsStream::make_context();
  tls_.emplace(socket_, pool_->tls_context);
  tls_->handshake(origin_.url.host, [this, self = shared_from_this()](const std::string& failure) {
    if (call_) failure.empty() ? begin() : fail(failure);
  });
}

void Connection::begin() {
  deadline_.clear();
  established_ = true;
  ++origin_.established;
  write();
  read();
}

void Connection::write() {
  writing_ = true;
  // The pending read reports a broken connection, after any early answer such as a 413.
  auto then = [this, self = shared_from_this(), call = call_](error_code, std::size_t) { writing_ = false; };
  const auto bytes = asio::buffer(call_->request);
  tls_ ? tls_->write(bytes, std::move(then)) : asio::async_write(socket_, bytes, std::move(then));
}

void Connection::read() {
  auto then = [this, self = shared_from_this()](error_code error, std::size_t bytes) {
    if (!socket_.is_open()) return;
    if (error) return lost(error);
    if (!call_) return close();
    answer_begun_ = true;
    parse({landing_.data(), bytes});
    if (socket_.is_open()) read();
  };
  const auto room = asio::buffer(landing_);
  tls_ ? tls_->read_some(room, std::move(then)) : socket_.async_read_some(room, std::move(then));
}

void Connection::await_response() {
  head_.reset();
  parser_.emplace(kMaxHeaderBytes, pool_->options.max_body_bytes);
  parser_->skip(call_->head_only);
}

void Connection::parse(std::string_view arrived) {
  if (const error_code error = parser_->feed(input_, arrived))
    return fail(fmt::format("bad response: {}", error.message()));
  if (!parser_->is_header_done()) return;
  if (parser_->status < 200) {
    await_response();
    return parse({});
  }
  if (!head_) head_ = Response{.status = parser_->status, .headers = std::move(parser_->headers)};
  if (call_->on_piece && !parser_->body.empty() &&
      header(head_->headers, "content-type").starts_with("text/event-stream")) {
    // A copy, because the callback may cancel the call.
    const Client::OnPiece on_piece = call_->on_piece;
    on_piece(*head_, std::exchange(parser_->body, {}));
  }
  if (call_ && parser_->is_done()) complete();
}

void Connection::complete() {
  const auto call = std::exchange(call_, nullptr);
  Reply reply{.response = std::move(*head_)};
  reply.response.body = std::move(parser_->body);
  parser_->keep_alive() && input_.empty() && !writing_ ? rest() : close();
  pool_->finish(*call, std::move(reply));
}

void Connection::rest() {
  Idle& waiting = origin_.idle;
  if (waiting.size() >= pool_->options.max_idle_connections) return close();
  place_in_pool_ = waiting.insert(waiting.end(), shared_from_this());
  deadline_.set(pool_->options.idle_timeout, [self = shared_from_this()] { self->close(); });
}

void Connection::lost(error_code error) {
  if (!call_ || (reused_ && !answer_begun_)) {
    const auto call = call_;
    close();
    if (call) pool_->start_fresh(call);
    if (origin_.established == 0 && pool_->options.on_hang_up) pool_->options.on_hang_up(origin_.url);
    return;
  }
  if (error != asio::error::eof) return fail(error.message());
  if (head_ && parser_->need_eof()) return complete();
  fail(answer_begun_ ? "the connection closed inside the response" : "the connection closed without a response");
}

void Connection::fail(std::string_view cause) {
  const auto call = call_;
  close();
  pool_->finish(*call, {.failure = fmt::format("{}: {}", call->server.str(), cause)});
}

}  // namespace

Client::Client(EventLoop& loop, ClientOptions options)
    : loop_(loop), pool_(std::make_shared<Pool>(loop.state_->io, std::move(options))) {}

Client::~Client() {
  loop_.run([this] { pool_->close(); });
}

Client::CallId Client::send(const Url& server, const Request& request, Seconds timeout, OnReply on_reply,
                            OnPiece on_piece) {
  CallId id = 0;
  loop_.run([&] {
    id = ++pool_->last_id;
    const auto [origin, is_new] = pool_->origins.try_emplace(server.origin());
    if (is_new) origin->second.url = server;
    const auto call = std::make_shared<Call>(pool_->io, id, server, origin->second);
    call->request = serialize(server, request);
    call->head_only = request.method == "HEAD";
    call->on_reply = std::move(on_reply);
    call->on_piece = std::move(on_piece);
    pool_->start(call, timeout);
  });
  return id;
}

void Client::cancel(CallId call) {
  loop_.run([&] { pool_->cancel(call); });
}

Response Client::fetch(const Url& server, const Request& request, Seconds timeout) {
  const auto promise = std::make_shared<std::promise<Reply>>();
  auto future = promise->get_future();
  send(server, request, timeout, [promise](Reply reply) { promise->set_value(std::move(reply)); });
  while (future.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
    if (pool_->io.stopped()) throw Error("the event loop stopped during a request to {}", server.str());
  }
  Reply reply = future.get();
  if (!reply.failure.empty()) throw Retryable("{}", reply.failure);
  return std::move(reply.response);
}

}  // namespace noria::net
