#include "noria/store/http_pool.h"

#include <curl/curl.h>

#include <algorithm>
#include <ctime>

#include "noria/base/ca_bundle.h"
#include "noria/base/error.h"
#include "noria/store/text.h"

namespace noria::store {
namespace {

constexpr std::size_t kMaxBodyBytes = std::size_t{16} << 20;
constexpr std::size_t kMaxIdleConnections = 16;
constexpr long kConnectTimeoutMs = 10'000;

template <auto Free>
struct Deleter {
  void operator()(auto* handle) const { Free(handle); }
};
using HeaderList = std::unique_ptr<curl_slist, Deleter<curl_slist_free_all>>;

// What libcurl's callbacks work on.
struct Exchange {
  const HttpRequest& request;
  HttpResponse response{};
  std::exception_ptr thrown{};
  // libcurl sends a request again by itself if a kept connection closes without an answer.
  int times_sent = 0;

  static int count_sending(void* self, char*, char*, int, int) {
    ++static_cast<Exchange*>(self)->times_sent;
    return CURL_PREREQFUNC_OK;
  }

  void add_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      // Each answer starts afresh, as the final one does after "100 Continue".
      response = {};
      response.status = static_cast<long>(number_after(line, " ").value_or(0));
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string name(line.substr(0, colon));
      std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
      response.headers[name] = trimmed(line.substr(colon + 1));
    }
  }

  void add_body(std::string_view piece) {
    if (request.on_body && response.is_2xx()) return request.on_body(response, bytes_of(piece));
    if (response.body.size() > kMaxBodyBytes) throw Error("the bucket's answer is over {} bytes", kMaxBodyBytes);
    response.body += piece;
  }

  template <void (Exchange::*Add)(std::string_view)>
  static std::size_t receive(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    try {
      (exchange.*Add)({data, size});
      return size;
    } catch (...) {
      exchange.thrown = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
  }
};

HeaderList describe(CURL* easy, Exchange& exchange) {
  const HttpRequest& request = exchange.request;
  std::vector<std::string> headers = request.headers;
  curl_easy_setopt(easy, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "HEAD") curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
  if (request.method == "PUT" || request.method == "POST") {
    curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    curl_easy_setopt(easy, CURLOPT_POSTFIELDS,
                     request.body.empty() ? static_cast<const void*>("") : request.body.data());
    headers.emplace_back("Content-Type: application/octet-stream");
    // Waiting would cost a round trip. The header cannot be left out: libcurl 7 would sign its absence wrongly.
    curl_easy_setopt(easy, CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
  }
  if (const Credentials& keys = request.credentials; !keys.key_id.empty()) {
    curl_easy_setopt(easy, CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", request.region).c_str());
    curl_easy_setopt(easy, CURLOPT_USERNAME, keys.key_id.c_str());
    curl_easy_setopt(easy, CURLOPT_PASSWORD, keys.secret.c_str());
    if (!keys.session_token.empty()) headers.push_back("x-amz-security-token: " + keys.session_token);
  }
  HeaderList list;
  for (const std::string& header : headers) list.reset(curl_slist_append(list.release(), header.c_str()));
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, list.get());
  curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, &Exchange::count_sending);
  curl_easy_setopt(easy, CURLOPT_PREREQDATA, &exchange);
  curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, &Exchange::receive<&Exchange::add_header>);
  curl_easy_setopt(easy, CURLOPT_HEADERDATA, &exchange);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, &Exchange::receive<&Exchange::add_body>);
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, &exchange);
  return list;
}

}  // namespace

// The multi handle owns the sockets, and is what lets another thread end a wait.
struct HttpPool::Connection {
  std::unique_ptr<CURLM, Deleter<curl_multi_cleanup>> multi{curl_multi_init()};
  std::unique_ptr<CURL, Deleter<curl_easy_cleanup>> easy{curl_easy_init()};

  CURLcode perform(const std::stop_token& stop) const {
    const std::stop_callback wake(stop, [this] { curl_multi_wakeup(multi.get()); });
    curl_multi_add_handle(multi.get(), easy.get());
    int running = 1;
    while (!stop.stop_requested() && curl_multi_perform(multi.get(), &running) == CURLM_OK && running > 0) {
      curl_multi_poll(multi.get(), nullptr, 0, 1000, nullptr);
    }
    const CURLMsg* const message = curl_multi_info_read(multi.get(), &running);
    const CURLcode result = message == nullptr ? CURLE_ABORTED_BY_CALLBACK : message->data.result;
    curl_multi_remove_handle(multi.get(), easy.get());
    return result;
  }
};

HttpPool::HttpPool(const S3Settings& settings)
    : ca_bundle_(settings.ca_bundle.empty() ? system_ca_bundle() : settings.ca_bundle), silence_(settings.silence) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) throw Error("cannot start libcurl: {}", curl_easy_strerror(started));
}

HttpPool::~HttpPool() = default;

std::unique_ptr<HttpPool::Connection> HttpPool::take() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return std::make_unique<Connection>();
  std::unique_ptr<Connection> connection = std::move(idle_.front());
  idle_.pop_front();
  return connection;
}

HttpResponse HttpPool::send(const HttpRequest& request, const std::stop_token& stop) {
  Exchange exchange{request};
  std::unique_ptr<Connection> connection = take();
  CURL* const easy = connection->easy.get();
  if (easy == nullptr || !connection->multi) throw Error("cannot open a connection: out of memory or descriptors");
  const HeaderList headers = describe(easy, exchange);
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  curl_easy_setopt(easy, CURLOPT_USERAGENT, "noria");
  curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, kConnectTimeoutMs);
  curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, static_cast<long>(silence_.count()));
  curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
  curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, 512L << 10);
  if (!ca_bundle_.empty()) curl_easy_setopt(easy, CURLOPT_CAINFO, ca_bundle_.c_str());

  const CURLcode result = connection->perform(stop);
  const char* location = nullptr;
  curl_easy_getinfo(easy, CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr) exchange.response.location = location;
  exchange.response.repeated = exchange.times_sent > 1;
  curl_easy_reset(easy);
  if (const std::lock_guard lock(mutex_); idle_.size() < kMaxIdleConnections) idle_.push_back(std::move(connection));

  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  if (result == CURLE_OK) return std::move(exchange.response);
  if (stop.stop_requested()) throw Error("a request to the bucket was called off");
  if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
    throw BadInput("the bucket's certificate cannot be trusted (AWS_CA_BUNDLE names the authorities): {}",
                   curl_easy_strerror(result));
  }
  if (result == CURLE_URL_MALFORMAT) throw BadInput("the bucket's endpoint is not a valid URL");
  exchange.response.failure = curl_easy_strerror(result);
  return std::move(exchange.response);
}

std::string percent_encode(std::string_view text) {
  if (text.empty()) return "";
  const std::unique_ptr<char, Deleter<curl_free>> encoded(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())));
  if (!encoded) throw std::bad_alloc();
  return encoded.get();
}

std::optional<Seconds> parse_retry_after(const std::string& header) {
  if (const std::optional<std::uint64_t> seconds = number_after(header, "")) return Seconds(*seconds);
  const std::time_t date = curl_getdate(header.c_str(), nullptr);
  return date < 0 ? std::nullopt : std::optional(Seconds(date - std::time(nullptr)));
}

}  // namespace noria::store
