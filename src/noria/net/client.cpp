#include "noria/net/client.h"

#include <algorithm>
#include <boost/asio/connect.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <future>
#include <list>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "noria/base/error.h"
#include "noria/net/late_answer.h"
#include "noria/net/tls.h"
#include "noria/net/wire.h"

namespace noria::net {
namespace {

constexpr std::size_t kMaxHeaderBytes = 64 << 10;

class ClientConnection;

// The connections to one scheme, host and port.
struct Origin {
  explicit Origin(const Url& server) : url(server), host_header(server.authority()) {
    url.prefix.clear();
    // Some gateways match the header against a bare name.
    if (url.port == (url.tls ? 443 : 80)) host_header.resize(host_header.rfind(':'));
  }

  Url url;
  std::string host_header;
  std::list<std::shared_ptr<ClientConnection>> idle;
  std::size_t established = 0;
};

struct Call {
  Call(Origin& to, const Url& server, const Request& request, Seconds limit, std::string_view more_head)
      : origin(to), prefix(server.prefix), body(request.body), head_only(request.method == "HEAD"), timeout(limit) {
    head.reserve(kUsualHeadBytes);
    head.append(request.method).append(" ").append(prefix).append(request.path).append(format_query(request.query));
    head.append(" HTTP/1.1\r\nhost: ").append(origin.host_header).append("\r\n");
    if (!body.empty() || (request.method != "GET" && !head_only))
      head.append("content-length: ").append(std::to_string(body.size())).append("\r\n");
    head.append(more_head);
    write_headers(request.headers, head);
  }

  void copy_body() { head += std::exchange(body, {}); }
  std::string server() const { return origin.url.str() + prefix; }

  Client::CallId id = 0;
  Origin& origin;
  std::string prefix;
  std::string head;
  std::string_view body;  // The caller's, unless it has been copied into the head.
  bool head_only;
  Seconds timeout;
  Seconds began = monotonic_now();
  Client::OnReply on_reply;
  Client::OnPiece on_piece;
  std::shared_ptr<ClientConnection> connection;
};

// A socket to one server, on the loop's thread. Its call owns it, or else the pool, where it waits.
class ClientConnection : public Link::Owner, public std::enable_shared_from_this<ClientConnection> {
 public:
  ClientConnection(std::shared_ptr<Client::Pool> pool, Origin& origin);

  void carry(std::shared_ptr<Call> call);
  void close();

 private:
  using Idle = std::list<std::shared_ptr<ClientConnection>>;

  struct Secure {
    Secure(Socket& socket, const TlsStream::Context& context) : stream(socket, context) {}

    TlsStream stream;
    bool writing = false;
    std::array<char, 16 << 10> landing;  // One record.
  };

  void received(std::string_view bytes) override;
  void lost(error_code error) override;

  void connect();
  void connect_to(const std::vector<tcp::endpoint>& endpoints);
  void secure();
  void begin();
  void write();
  void read_securely();
  void await_response();
  void parse(std::string_view arrived);
  void complete();
  void fail(std::string_view cause);
  void abandon(Reply reply);
  void rest();
  void leave_pool();

  std::shared_ptr<Client::Pool> pool_;
  Origin& origin_;
  Socket socket_;  // Without TLS, the link takes it over once it is connected.
  Link link_;
  std::unique_ptr<Secure> tls_;
  Deadline deadline_;  // For connecting, and for resting.
  Deadline call_deadline_;
  std::optional<Idle::iterator> place_in_pool_;
  bool established_ = false;
  bool reused_ = false;

  std::shared_ptr<Call> call_;
  std::string input_;
  bool answer_begun_ = false;
  std::optional<Parser<false>> parser_;
  std::optional<Response> head_;
};

}  // namespace

struct Client::Pool : std::enable_shared_from_this<Pool> {
  Pool(LoopState& loop, ClientOptions client_options)
      : io(loop.io), poller(loop.poller), options(std::move(client_options)) {
    if (options.heartbeat_interval > Seconds(0))
      heartbeat_line = fmt::format("{}: {:.0f}\r\n", kHeartbeatHeader, 1000 * options.heartbeat_interval.count());
  }

  std::shared_ptr<Call> prepare(const Url& server, const Request& request, Seconds timeout) {
    const auto key = std::tie(server.port, server.tls, server.host);
    auto origin = origins.find(key);
    if (origin == origins.end()) origin = origins.emplace(key, server).first;
    return std::make_shared<Call>(origin->second, server, request, timeout, heartbeat_line);
  }

  CallId start(const std::shared_ptr<Call>& call, OnReply on_reply, OnPiece on_piece) {
    call->id = ++last_id;
    call->on_reply = std::move(on_reply);
    call->on_piece = std::move(on_piece);
    calls.emplace(call->id, call);
    const auto& waiting = call->origin.idle;
    // The connection used last is the least likely to have been closed.
    waiting.empty() ? start_fresh(call) : waiting.back()->carry(call);
    return call->id;
  }

  void start_fresh(const std::shared_ptr<Call>& call) {
    if (calls.size() + idle_connections > options.max_connections) {
      const auto idlest =
          std::ranges::max_element(origins, {}, [](const auto& each) { return each.second.idle.size(); });
      // A server's last one stays, to show a hang-up.
      if (idlest->second.idle.size() > 1) idlest->second.idle.front()->close();
    }
    std::make_shared<ClientConnection>(shared_from_this(), call->origin)->carry(call);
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
    call->connection->close();
    forget(*call);
  }

  void forget(Call& call) {
    calls.erase(call.id);
    call.connection.reset();
    call.on_reply = nullptr;
    call.on_piece = nullptr;
  }

  void close() {
    options.on_hang_up = nullptr;
    while (!calls.empty()) cancel(calls.begin()->first);
    for (auto& [name, origin] : origins) {
      while (!origin.idle.empty()) origin.idle.back()->close();
    }
  }

  asio::io_context& io;
  Poller& poller;
  ClientOptions options;
  std::string heartbeat_line;
  CallId last_id = 0;
  std::size_t idle_connections = 0;
  boost::unordered_flat_map<CallId, std::shared_ptr<Call>> calls;
  std::map<std::tuple<std::uint16_t, bool, std::string>, Origin, std::less<>> origins;
  TlsStream::Context tls_context;
};

namespace {

ClientConnection::ClientConnection(std::shared_ptr<Client::Pool> pool, Origin& origin)
    : pool_(std::move(pool)), origin_(origin), socket_(pool_->io), deadline_(pool_->io), call_deadline_(pool_->io) {}

void ClientConnection::carry(std::shared_ptr<Call> call) {
  call_ = std::move(call);
  call_->connection = shared_from_this();
  reused_ = place_in_pool_.has_value();
  leave_pool();
  answer_begun_ = false;
  await_response();
  call_deadline_.set(call_->timeout - (monotonic_now() - call_->began), [this] {
    abandon({.failure = fmt::format("{} did not answer within {:g} s", call_->server(), call_->timeout.count()),
             .timed_out = true});
  });
  reused_ ? write() : connect();
}

void ClientConnection::close() {
  const auto self = shared_from_this();
  error_code ignored;
  std::ignore = socket_.close(ignored);
  link_.close();
  call_.reset();
  call_deadline_.clear();
  if (std::exchange(established_, false)) --origin_.established;
  leave_pool();
}

void ClientConnection::leave_pool() {
  deadline_.clear();
  if (!place_in_pool_) return;
  --pool_->idle_connections;
  origin_.idle.erase(*std::exchange(place_in_pool_, std::nullopt));
}

void ClientConnection::connect() {
  deadline_.set(pool_->options.connect_timeout,
                [this] { fail(fmt::format("no connection within {:g} s", pool_->options.connect_timeout.count())); });
  const Url& server = origin_.url;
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

void ClientConnection::connect_to(const std::vector<tcp::endpoint>& endpoints) {
  asio::async_connect(socket_, endpoints, [this, self = shared_from_this()](error_code error, const tcp::endpoint&) {
    if (!call_) return;
    if (error) return fail(error.message());
    std::ignore = socket_.set_option(tcp::no_delay(true), error);
    origin_.url.tls ? secure() : begin();
  });
}

void ClientConnection::secure() {
  if (!pool_->tls_context) pool_->tls_context = TlsStream::make_context();
  tls_ = std::make_unique<Secure>(socket_, pool_->tls_context);
  tls_->stream.handshake(origin_.url.host, [this, self = shared_from_this()](const std::string& failure) {
    if (call_) failure.empty() ? begin() : fail(failure);
  });
}

void ClientConnection::begin() {
  deadline_.clear();
  established_ = true;
  ++origin_.established;
  tls_ ? read_securely() : link_.open(pool_->poller, socket_.release(), weak_from_this());
  write();
}

// Reading reports a broken connection, after any early answer such as a 413.
void ClientConnection::write() {
  if (!tls_) return link_.write(call_->head, call_->body);
  call_->copy_body();
  tls_->writing = true;
  tls_->stream.write(asio::buffer(call_->head), [this, self = shared_from_this(), call = call_](
                                                    error_code, std::size_t) { tls_->writing = false; });
}

void ClientConnection::read_securely() {
  tls_->stream.read_some(asio::buffer(tls_->landing),
                         [this, self = shared_from_this()](error_code error, std::size_t bytes) {
                           if (!socket_.is_open()) return;
                           error ? lost(error) : received({tls_->landing.data(), bytes});
                           if (socket_.is_open()) read_securely();
                         });
}

void ClientConnection::received(std::string_view bytes) {
  if (!call_) return close();
  answer_begun_ = true;
  parse(bytes);
}

void ClientConnection::await_response() {
  head_.reset();
  parser_.emplace(kMaxHeaderBytes, pool_->options.max_body_bytes);
  parser_->skip(call_->head_only);
}

void ClientConnection::parse(std::string_view arrived) {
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

void ClientConnection::complete() {
  const auto call = std::exchange(call_, nullptr);
  Reply reply{.response = std::move(*head_)};
  reply.response.body = std::move(parser_->body);
  if (!unwrap_late_answer(reply.response))
    reply = {.failure = fmt::format("{}: the response ended before its answer", call->server())};
  call_deadline_.clear();
  const bool writing = tls_ ? tls_->writing : link_.unsent() > 0;
  parser_->keep_alive() && input_.empty() && !writing ? rest() : close();
  pool_->finish(*call, std::move(reply));
}

void ClientConnection::rest() {
  Idle& waiting = origin_.idle;
  if (waiting.size() >= pool_->options.max_idle_connections) return close();
  place_in_pool_ = waiting.insert(waiting.end(), shared_from_this());
  ++pool_->idle_connections;
  deadline_.set(pool_->options.idle_timeout, [this] { close(); });
}

void ClientConnection::lost(error_code error) {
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

void ClientConnection::fail(std::string_view cause) {
  abandon({.failure = fmt::format("{}: {}", call_->server(), cause)});
}

void ClientConnection::abandon(Reply reply) {
  const auto self = shared_from_this();
  const auto call = call_;
  close();
  pool_->finish(*call, std::move(reply));
}

}  // namespace

Client::Client(EventLoop& loop, ClientOptions options)
    : loop_(loop), pool_(std::make_shared<Pool>(*loop.state_, std::move(options))) {}

Client::~Client() {
  loop_.run([this] { pool_->close(); });
}

Client::CallId Client::send(const Url& server, const Request& request, Seconds timeout, OnReply on_reply,
                            OnPiece on_piece) {
  CallId id = 0;
  loop_.run([&] {
    const auto call = pool_->prepare(server, request, timeout);
    call->copy_body();
    id = pool_->start(call, std::move(on_reply), std::move(on_piece));
  });
  return id;
}

Client::CallId Client::send_borrowed(const Url& server, const Request& request, Seconds timeout, OnReply on_reply,
                                     OnPiece on_piece) {
  return pool_->start(pool_->prepare(server, request, timeout), std::move(on_reply), std::move(on_piece));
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
