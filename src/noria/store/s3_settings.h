#pragma once

#include <functional>
#include <memory>
#include <string>

#include "noria/base/time.h"
#include "noria/store/aws_profile.h"

namespace noria::store {

struct Credentials {
  // Requests are not signed if this is empty.
  std::string key_id;
  std::string secret;
  std::string session_token;
  bool operator==(const Credentials&) const = default;
};

// How to reach a bucket that speaks S3.
struct S3Settings {
  // As the user names it. It holds no secret.
  std::string url;
  std::string bucket;
  // Goes before every key. Empty, or with a slash at its end.
  std::string prefix;
  // Empty for AWS's own.
  std::string endpoint;
  std::string region = "us-east-1";
  bool path_style = true;
  std::string ca_bundle;
  // If set, connections go here, whatever the endpoint.
  std::string unix_socket;
  // Called again after a refusal, since a session's credentials may have been renewed in their file.
  std::function<Credentials()> credentials = [] { return Credentials(); };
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
  // Released when the bucket is no longer used.
  std::shared_ptr<void> lifeline;

  // The bucket's HTTP URL, without a slash at its end.
  std::string address() const;
};

// For s3://BUCKET[/PREFIX], or for hf://buckets/NAMESPACE/NAME[/PREFIX] through its gateway. It contacts nothing.
// Throws BadInput for a malformed URL or setting, and if there are no credentials.
S3Settings s3_settings(const std::string& url, const Environment& environment = process_environment);

// The variables with which a machine that has no AWS files opens the same bucket. They hold its secrets.
std::map<std::string, std::string> portable_environment(const std::string& url,
                                                        const Environment& environment = process_environment);

// Whether the AWS variables or profile hold keys for Hugging Face's gateway. No other keys are ever sent there.
bool has_gateway_keys(const Environment& environment = process_environment);

// For an hf:// URL through the relay of python/noria/store/hub_relay.py, which listens on `unix_socket`.
S3Settings relay_settings(const std::string& url, const std::string& unix_socket, std::size_t part_bytes);

}  // namespace noria::store
