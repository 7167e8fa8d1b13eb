#include "noria/store/s3_client.h"

#include <fmt/format.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "noria/base/error.h"
#include "noria/store/bucket.h"
#include "noria/store/text.h"

namespace noria::store {
namespace {

constexpr int kMaxRedirects = 5;
constexpr int kMaxAdaptations = 3;
constexpr Seconds kRenewalPause{30};
constexpr Seconds kTimeInPassing{3};

bool is_one_of(const std::string& code, std::initializer_list<std::string_view> codes) {
  return std::ranges::find(codes, code) != codes.end();
}

std::string one_line(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, ' ');
  return text.substr(0, 300);
}

// Only the code and message are quoted: the rest of an error document can repeat the credentials.
std::string cause_of(const S3Response& response) {
  if (!response.failure.empty()) return response.failure;
  if (response.code.empty()) return fmt::format("HTTP {}", response.status);
  return fmt::format("HTTP {} {}: {}", response.status, response.code, response.message);
}

bool is_passing(const S3Request& request, const S3Response& response) {
  if (!response.failure.empty() || response.status == 408 || response.status == 429) return true;
  if (response.status >= 500) return response.status != 501;
  // A conflict while completing a multipart upload ends that upload instead.
  if (response.status == 409) return request.method != "POST";
  // Completion answers 200 before it does the work, and then sends a result, an error or nothing.
  if (response.status == 200 && request.method == "POST" && !response.document().document_element()) return true;
  return is_one_of(response.code, {"InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout", "BadDigest",
                                   "IncompleteBody", "XAmzContentSHA256Mismatch"});
}

Seconds asked_wait(const S3Response& response) {
  const std::optional<Quota> quota = Quota::parse(response.header("ratelimit"));
  return std::max(parse_retry_after(response.header("retry-after")).value_or(Seconds(0)),
                  quota && quota->remaining == 0 ? quota->renewed_in : Seconds(0));
}

std::string encode_path(const std::string& path) {
  std::string encoded = percent_encode(path);
  for (std::size_t at = 0; (at = encoded.find("%2F", at)) != std::string::npos;) encoded.replace(at, 3, "/");
  return encoded;
}

}  // namespace

std::string sha256_hex(Bytes bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

pugi::xml_document S3Response::document() const {
  pugi::xml_document document;
  if (!document.load_buffer(body.data(), body.size())) document.reset();
  return document;
}

S3Client::S3Client(S3Settings settings)
    : settings_(std::move(settings)),
      pool_(settings_),
      credentials_(settings_.credentials),
      region_(settings_.region),
      address_(settings_.address()) {
  check_credentials(credentials_, settings_.credentials_source);
}

HttpRequest S3Client::prepare(const S3Request& request) {
  std::string target = request.key.empty() ? "" : '/' + encode_path(settings_.prefix + request.key);
  if (target.empty() && !settings_.path_style) target = "/";
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    target += fmt::format("{}{}={}", std::exchange(separator, '&'), name, percent_encode(value));
  }
  std::vector<std::string> headers = {"x-amz-content-sha256: " + request.body_sha256};
  if (request.only_if_absent) headers.emplace_back("If-None-Match: *");
  const std::lock_guard lock(mutex_);
  return {request.method, address_ + target, std::move(headers), request.body, credentials_, region_, {}};
}

S3Response S3Client::exchange(HttpRequest request, const std::stop_token& stop) {
  S3Response response;
  for (int redirects = 0;; ++redirects) {
    static_cast<HttpResponse&>(response) = pool_.send(request, stop);
    if (const std::optional<Quota> quota = Quota::parse(response.header("ratelimit")); quota && !request.on_body) {
      quota_interval_s_ = quota->poll_interval().count();
    }
    if (redirects > 0 && response.status / 100 == 4 && response.status != 416) {
      response.failure = fmt::format("the host that it redirects to answers HTTP {}", response.status);
    }
    if (!request.on_body || response.location.empty() || redirects == kMaxRedirects) break;
    if (request.url.starts_with("https:") && !response.location.starts_with("https:")) {
      throw Error("{} redirects to a host without TLS", settings_.url);
    }
    // Whatever host it names gets the range and nothing else.
    request.url = response.location;
    request.credentials = {};
    std::erase_if(request.headers, [](const std::string& header) { return !header.starts_with("Range:"); });
  }
  if (!response.is_2xx() || request.method == "POST") {
    const pugi::xml_document document = response.document();
    response.code = one_line(document.child("Error").child_value("Code"));
    response.message = one_line(document.child("Error").child_value("Message"));
  }
  return response;
}

// Takes up the region that the server names, or renewed credentials. If those are out of reach for now, the refusal
// becomes a passing fault.
void S3Client::adapt_to(S3Response& refusal, const std::stop_token& stop) {
  if (refusal.status != 301 && refusal.status != 400 && refusal.status != 401 && refusal.status != 403) return;
  if (const std::string region = refusal.header("x-amz-bucket-region"); is_plain_name(region)) {
    const std::lock_guard lock(mutex_);
    S3Settings moved = settings_;
    moved.region = region_ = region;
    address_ = moved.address();
  }
  try {
    renew(stop);
  } catch (const Retryable& error) {
    refusal.failure = error.what();
  }
}

// One thread renews, while the others go on with the old credentials, which are still good.
void S3Client::renew_if_due(const std::stop_token& stop) {
  {
    const std::lock_guard lock(mutex_);
    if (monotonic_now() < credentials_.renew_at) return;
    credentials_.renew_at = monotonic_now() + kRenewalPause;
  }
  try {
    renew(stop);
  } catch (const Error& error) {
    if (stop.stop_requested()) throw;
    spdlog::warn("{}", error.what());
  }
}

void S3Client::renew(const std::stop_token& stop) {
  if (!settings_.renew_credentials) return;
  Credentials renewed = settings_.renew_credentials(stop);
  check_credentials(renewed, settings_.credentials_source);
  const std::lock_guard lock(mutex_);
  credentials_ = std::move(renewed);
}

S3Response S3Client::repeat(const S3Request& request, const Attempt& attempt, const std::stop_token& stop) {
  const auto identity = [this] {
    const std::lock_guard lock(mutex_);
    return std::pair(credentials_, region_);
  };
  Backoff backoff(settings_.patience, settings_.max_attempts);
  bool repeated = false;
  for (int adaptations = 0;;) {
    renew_if_due(stop);
    const auto [used_credentials, used_region] = identity();
    bool progressed = false;
    S3Response response = attempt(progressed);
    repeated = response.repeated = repeated || response.repeated;
    if (!is_passing(request, response)) adapt_to(response, stop);
    if (!is_passing(request, response)) {
      const auto [credentials, region] = identity();
      const bool is_unchanged = credentials.has_keys_of(used_credentials) && region == used_region;
      if (response.ok() || is_unchanged || adaptations++ == kMaxAdaptations) return response;
      continue;
    }
    repeated = true;
    if (progressed) backoff.after_progress();
    retries_.wait(backoff, fmt::format("{} at {}: {}", url_of(request.key), settings_.address(), cause_of(response)),
                  asked_wait(response), stop);
  }
}

S3Response S3Client::send(const S3Request& request, const std::stop_token& stop) {
  return repeat(request, [&](bool&) { return exchange(prepare(request), stop); }, stop);
}

S3Response S3Client::demand(const S3Request& request, const std::stop_token& stop) {
  S3Response response = send(request, stop);
  if (!response.ok()) fail(request, response);
  return response;
}

void S3Client::send_in_passing(const S3Request& request) noexcept {
  try {
    std::stop_source deadline;
    const std::jthread timer([&](const std::stop_token& done) {
      pause(kTimeInPassing, done);
      deadline.request_stop();
    });
    exchange(prepare(request), deadline.get_token());
  } catch (const std::exception& error) {
    spdlog::debug("{} is left for later: {}", url_of(request.key), error.what());
  }
}

void S3Client::fail(const S3Request& request, const S3Response& response) const {
  const std::string cause = cause_of(response);
  const std::string& source = settings_.credentials_source;
  const bool reads = request.method == "GET" || request.method == "HEAD";
  if (response.code == "NoSuchBucket" || (response.status == 404 && request.key.empty())) {
    throw BadInput("the bucket of {} does not exist; create it first ({})", settings_.url, cause);
  }
  if (response.status == 404 && reads) throw NotFound("there is no object {}", url_of(request.key));
  if (response.status == 401 || is_one_of(response.code, {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken",
                                                          "InvalidToken", "TokenRefreshRequired"})) {
    throw BadInput("{} does not accept the credentials in {} ({})", settings_.url, source, cause);
  }
  if (response.status == 402) throw BadInput("the account of {} has reached a limit ({})", settings_.url, cause);
  if (response.status == 403 && response.code != "RequestTimeTooSkewed") {
    if (reads) throw BadInput("the credentials in {} may not read {} ({})", source, url_of(request.key), cause);
    throw BadInput("{} is read-only for the credentials in {} ({})", settings_.url, source, cause);
  }
  throw Error("{} {} failed: {}", request.method, url_of(request.key), cause);
}

bool S3Client::exists(const std::string& key, const std::stop_token& stop) {
  const S3Request request{"HEAD", key};
  const S3Response response = send(request, stop);
  if (response.status == 404) return false;
  // Hugging Face's gateway redirects to an object that exists.
  if (!response.ok() && response.status != 302) fail(request, response);
  return true;
}

void S3Client::read_part(const std::string& key, std::uint64_t offset, std::optional<Extent>& extent,
                         const ByteSink& sink, const std::stop_token& stop, std::uint64_t limit) {
  const S3Request request{"GET", key};
  std::uint64_t next = offset;
  const auto end = [&] {
    return extent && !extent->size ? limit
                                   : std::min({offset + settings_.part_bytes, extent ? *extent->size : limit, limit});
  };
  // Returns where in the object the answer starts.
  const auto begin_answer = [&](const HttpResponse& response) -> std::uint64_t {
    const std::string range = response.status == 206 ? response.header("content-range") : "";
    const Extent seen{number_after(range, "/"), response.header("etag")};
    const std::uint64_t start = number_after(range, " ").value_or(0);
    if (start > next || (response.status == 206 && !seen.size))
      throw Corrupt("{} came with a wrong range", url_of(key));
    if (!extent) extent = seen;
    if (seen.etag != extent->etag || (seen.size && extent->size && seen.size != extent->size)) {
      throw Corrupt("{} changed while it was read", url_of(key));
    }
    return start;
  };
  const auto attempt = [&](bool& progressed) {
    HttpRequest http = prepare(request);
    http.headers.push_back(
        fmt::format("Range: bytes={}-{}", next, end() == UINT64_MAX ? "" : std::to_string(end() - 1)));
    std::optional<std::uint64_t> position;
    http.on_body = [&](const HttpResponse& response, Bytes piece) {
      if (!position) position = begin_answer(response);
      const std::uint64_t start = std::exchange(*position, *position + piece.size());
      if (*position <= next || next == end()) return;
      const Bytes fresh = slice(piece, next - start, end() - next);
      sink(fresh);
      next += fresh.size();
      progressed = true;
    };
    return exchange(std::move(http), stop);
  };
  const S3Response response = repeat(request, attempt, stop);
  // An empty object has no range at all.
  if (!response.ok() && response.status != 416) fail(request, response);
  if (extent && extent->size && next != end()) throw Corrupt("{} ends early, at byte {}", url_of(key), next);
}

}  // namespace noria::store
