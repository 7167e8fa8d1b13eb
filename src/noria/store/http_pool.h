#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "noria/base/bytes.h"
#include "noria/store/s3_settings.h"

namespace noria::store {

struct HttpResponse {
  long status = 0;
  // By their names in lower case.
  std::map<std::string, std::string> headers;
  std::string body;
  // Where a redirect leads. It may hold a signature, so it belongs in no message.
  std::string location;
  // Why the exchange broke off, if it did.
  std::string failure;
  // Whether an earlier attempt may have taken effect, with its acknowledgement lost.
  bool repeated = false;

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
  bool is_2xx() const { return failure.empty() && status / 100 == 2; }
};

struct HttpRequest {
  std::string method;
  // Its query must be canonical as SigV4 has it, since libcurl 7 signs it as it stands.
  std::string url;
  std::vector<std::string> headers;
  Bytes body;
  // Unless the key id is empty, the request is signed for the region.
  Credentials credentials;
  std::string region;
  // If set, it takes the body of a 2xx answer. What it throws is passed on.
  std::function<void(const HttpResponse&, Bytes)> on_body;
};

// Blocking HTTP on libcurl, over connections that are kept for the next request. Any thread may call it.
class HttpPool {
 public:
  explicit HttpPool(const S3Settings& settings);
  ~HttpPool();

  // One attempt, which follows no redirect. Throws Error on a stop, and BadInput if the server is not to be trusted.
  HttpResponse send(const HttpRequest& request, const std::stop_token& stop);

 private:
  struct Connection;

  std::unique_ptr<Connection> take();

  const std::string ca_bundle_;
  const Seconds silence_;
  std::mutex mutex_;
  // They take turns, so that polling keeps them all from being closed as idle.
  std::deque<std::unique_ptr<Connection>> idle_;
};

std::string percent_encode(std::string_view text);
// The wait that a Retry-After header asks for, in seconds or as a date.
std::optional<Seconds> parse_retry_after(const std::string& header);

}  // namespace noria::store
