#pragma once

#include <atomic>
#include <pugixml.hpp>

#include "noria/store/http_pool.h"
#include "noria/store/retries.h"

namespace noria::store {

std::string sha256_hex(Bytes bytes);

struct S3Request {
  std::string method;
  // Below the prefix. Empty for a request about the bucket.
  std::string key{};
  std::map<std::string, std::string> query{};
  // Asks that an existing object be left alone.
  bool only_if_absent = false;
  Bytes body{};
  std::string body_sha256 = sha256_hex({});

  void set_body(Bytes bytes) {
    body = bytes;
    body_sha256 = sha256_hex(bytes);
  }
};

struct S3Response : HttpResponse {
  // From an error document, which a 200 may hold too.
  std::string code;
  std::string message;

  bool ok() const { return is_2xx() && code.empty(); }
  pugi::xml_document document() const;
};

// What the first answer to a read says about the whole object.
struct Extent {
  // Absent if the server ignores ranges, and so sends all of it.
  std::optional<std::uint64_t> size;
  std::string etag;
};

// Signed requests to one bucket, repeated through passing faults. Any thread may call it. Its calls throw Retryable
// when their patience has run out, and Error on a stop.
class S3Client {
 public:
  explicit S3Client(S3Settings settings);

  const S3Settings& settings() const { return settings_; }
  std::string url_of(const std::string& key) const { return key.empty() ? settings_.url : settings_.url + '/' + key; }
  Seconds poll_interval() const { return std::max(settings_.poll_interval, Seconds(quota_interval_s_)); }

  // The first answer that repeating would not change.
  S3Response send(const S3Request& request, const std::stop_token& stop);
  // The same, but anything but success is thrown.
  S3Response demand(const S3Request& request, const std::stop_token& stop);
  // One attempt of a few seconds that no stop cuts short, for tidying up on the way out.
  void send_in_passing(const S3Request& request) noexcept;
  // BadInput for what only the user can mend, NotFound for a missing object, else Error.
  [[noreturn]] void fail(const S3Request& request, const S3Response& response) const;

  bool exists(const std::string& key, const std::stop_token& stop);
  // Streams the part of the object that starts at `offset`, each byte once however often the connection breaks.
  // `extent` is set before the first piece, or if it is set already, it is checked. No byte from `limit` on comes.
  void read_part(const std::string& key, std::uint64_t offset, std::optional<Extent>& extent, const ByteSink& sink,
                 const std::stop_token& stop, std::uint64_t limit);

 private:
  // One attempt. It sets the flag if it has moved data.
  using Attempt = std::function<S3Response(bool& progressed)>;

  S3Response repeat(const S3Request& request, const Attempt& attempt, const std::stop_token& stop);
  HttpRequest prepare(const S3Request& request);
  S3Response exchange(HttpRequest request, const std::stop_token& stop);
  void adapt_to(S3Response& refusal, const std::stop_token& stop);
  void renew_if_due(const std::stop_token& stop);
  void renew(const std::stop_token& stop);

  const S3Settings settings_;
  HttpPool pool_;
  std::atomic<double> quota_interval_s_ = 0;
  Retries retries_;
  std::mutex mutex_;
  // These follow what the server says.
  Credentials credentials_;
  std::string region_;
  std::string address_;
};

}  // namespace noria::store
