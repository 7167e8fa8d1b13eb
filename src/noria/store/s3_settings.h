#pragma once

#include <functional>
#include <stop_token>
#include <string>

#include "noria/base/time.h"

namespace noria::store {

struct Credentials {
  // Requests are not signed if this is empty.
  std::string key_id;
  std::string secret;
  std::string session_token;
  // When to ask for their successors, by monotonic_now().
  Seconds renew_at = Seconds::max();

  bool has_keys_of(const Credentials& other) const {
    return key_id == other.key_id && secret == other.secret && session_token == other.session_token;
  }
};

// s3://BUCKET[/PREFIX] or hf://buckets/OWNER/BUCKET[/PREFIX].
struct BucketUrl {
  // As the user names it. It holds no secret.
  std::string url;
  // Empty for s3://.
  std::string owner;
  std::string bucket;
  // Goes before every key. Empty, or with a slash at its end.
  std::string prefix;

  // Throws BadInput, which does not quote the URL.
  static BucketUrl parse(std::string_view url);
};

// How to reach a bucket that speaks S3.
struct S3Settings : BucketUrl {
  // Empty for AWS's own.
  std::string endpoint;
  std::string region = "us-east-1";
  bool path_style = true;
  std::string ca_bundle;
  Credentials credentials;
  // If set, it is called at `renew_at` and after a refusal, on any thread. It must give up on a stop.
  std::function<Credentials(const std::stop_token&)> renew_credentials;
  // Completes "the credentials in ...".
  std::string credentials_source;

  // A transfer holds at most part_bytes * (concurrency + 1) in memory.
  std::size_t part_bytes = std::size_t{32} << 20;
  std::size_t concurrency = 8;
  // How long a request is repeated, and how often; 0 is any number of times.
  Seconds patience{120};
  std::size_t max_attempts = 0;
  // A connection that is silent for this long is given up.
  Seconds silence{30};
  Seconds poll_interval{1};

  // The bucket's HTTP URL, without a slash at its end.
  std::string address() const;
};

// The value of an environment variable, or nothing.
using Environment = std::function<std::string(const std::string& name)>;
std::string process_environment(const std::string& name);

// From the variables of docs/buckets.md; an hf:// URL goes through its gateway. It reads no file and contacts nothing.
// Throws BadInput for a malformed URL or setting, and if there are no credentials.
S3Settings s3_settings(const std::string& url, const Environment& environment = process_environment);

// Throws BadInput for credentials that cannot go into a request.
void check_credentials(const Credentials& credentials, const std::string& source);

}  // namespace noria::store
