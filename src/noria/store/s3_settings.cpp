#include "noria/store/s3_settings.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "noria/base/error.h"
#include "noria/store/bucket.h"
#include "noria/store/text.h"

namespace noria::store {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::string_view kGatewayKeyPrefix = "HFAK";
// With a free account's 1,000 API calls in five minutes, each follower takes 6% of the quota.
constexpr Seconds kHubPollInterval{5};

std::string first_of(std::initializer_list<std::string> values) {
  const auto found = std::ranges::find_if(values, [](const std::string& value) { return !value.empty(); });
  return found == values.end() ? "" : *found;
}

bool is_control(unsigned char letter) { return letter < ' ' || letter == 0x7f; }

// Takes the first name off the path.
std::string take_name(std::string_view& path) {
  std::string name(path.substr(0, path.find('/')));
  path.remove_prefix(std::min(path.size(), name.size() + 1));
  return name;
}

std::string checked_endpoint(std::string endpoint) {
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const bool is_http = endpoint.starts_with("http://") || endpoint.starts_with("https://");
  if (!endpoint.empty() && (!is_http || endpoint.find_first_of("@?# ") != std::string::npos)) {
    throw BadInput("the S3 endpoint must have the form http[s]://HOST[:PORT][/PATH], with no credentials in it");
  }
  return endpoint;
}

// A count, or a size as the AWS command line writes it, such as 64MB.
std::size_t read_quantity(const std::string& name, const std::string& text, std::size_t least, std::size_t most,
                          std::size_t usual) {
  if (text.empty()) return usual;
  const std::size_t digits = std::min(text.size(), text.find_first_not_of("0123456789"));
  const std::map<std::string_view, int> shifts = {{"", 0},     {"KB", 10}, {"KiB", 10}, {"MB", 20},
                                                  {"MiB", 20}, {"GB", 30}, {"GiB", 30}};
  const auto shift = shifts.find(trimmed(std::string_view(text).substr(digits)));
  const std::optional<std::uint64_t> number = number_after(text, "");
  if (!number || shift == shifts.end() || *number > most >> shift->second || *number << shift->second < least) {
    throw BadInput("the AWS setting {} is '{}', and must be from {} to {}", name, text, least, most);
  }
  return *number << shift->second;
}

void configure_aws(const Environment& environment, S3Settings& settings) {
  if (settings.credentials.key_id.empty()) {
    throw BadInput("there are no credentials for {}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", settings.url);
  }
  settings.endpoint = checked_endpoint(first_of({environment("AWS_ENDPOINT_URL_S3"), environment("AWS_ENDPOINT_URL")}));
  settings.region = first_of({environment("AWS_REGION"), environment("AWS_DEFAULT_REGION"), settings.region});
  if (!is_plain_name(settings.region)) throw BadInput("'{}' is not the name of an AWS region", settings.region);
  const std::string style = first_of({environment("NORIA_S3_ADDRESSING_STYLE"), "auto"});
  if (style != "auto" && style != "path" && style != "virtual") {
    throw BadInput("the AWS setting addressing_style is '{}', and must be auto, path or virtual", style);
  }
  // A dot in the bucket's name would put the host outside AWS's certificate.
  const bool fits_host =
      settings.bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  settings.path_style = style == "auto" ? !settings.endpoint.empty() || !fits_host : style == "path";
}

void configure_gateway(const Environment& environment, S3Settings& settings) {
  // No other keys are ever sent there.
  if (!settings.credentials.key_id.starts_with(kGatewayKeyPrefix)) {
    throw BadInput("there are no credentials for {}: its S3 gateway needs a key id that starts with {}", settings.url,
                   kGatewayKeyPrefix);
  }
  settings.endpoint =
      checked_endpoint(first_of({environment("NORIA_HF_S3_ENDPOINT"), "https://s3.hf.co"})) + '/' + settings.owner;
  settings.poll_interval = kHubPollInterval;
  // The gateway prefers few large parts, and may work on one for a while before it answers.
  settings.part_bytes = 128 * kMiB;
  settings.concurrency = 4;
  settings.silence = Seconds(90);
}

}  // namespace

std::string S3Settings::address() const {
  std::string base = endpoint;
  if (base.empty()) base = fmt::format("https://s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  return path_style ? fmt::format("{}/{}", base, bucket) : base.insert(base.find("://") + 3, bucket + '.');
}

BucketUrl BucketUrl::parse(std::string_view url) {
  BucketUrl parsed;
  const bool is_hub = url.starts_with("hf://");
  std::string_view path = url.substr(std::min(url.size(), std::string_view("s3://").size()));
  while (path.ends_with('/')) path.remove_suffix(1);
  parsed.url = url.substr(0, path.data() + path.size() - url.data());
  const bool starts_well = is_hub ? take_name(path) == "buckets" : url.starts_with("s3://");
  if (is_hub) parsed.owner = take_name(path);
  parsed.bucket = take_name(path);
  parsed.prefix = path.empty() ? "" : fmt::format("{}/", path);
  const std::string framed = '/' + parsed.prefix;
  const bool is_odd = std::ranges::any_of(std::initializer_list<const char*>{"//", "/./", "/../", "\\", "?"},
                                          [&](const char* part) { return framed.find(part) != std::string::npos; });
  if (!starts_well || (is_hub && !is_plain_name(parsed.owner)) || !is_plain_name(parsed.bucket) || is_odd ||
      std::ranges::any_of(framed, is_control)) {
    throw BadInput("the bucket's URL must have the form {}[/PREFIX], with no credentials or query in it",
                   is_hub ? "hf://buckets/NAMESPACE/NAME" : "s3://BUCKET");
  }
  return parsed;
}

std::string process_environment(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  return value == nullptr ? "" : std::string(trimmed(value));
}

S3Settings s3_settings(const std::string& url, const Environment& environment) {
  S3Settings settings;
  static_cast<BucketUrl&>(settings) = BucketUrl::parse(url);
  settings.credentials = {environment("AWS_ACCESS_KEY_ID"), environment("AWS_SECRET_ACCESS_KEY"),
                          environment("AWS_SESSION_TOKEN")};
  settings.credentials_source = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
  if (settings.owner.empty()) {
    configure_aws(environment, settings);
  } else {
    configure_gateway(environment, settings);
  }
  settings.ca_bundle = environment("AWS_CA_BUNDLE");
  settings.max_attempts = read_quantity("max_attempts", environment("AWS_MAX_ATTEMPTS"), 1, 1'000'000, 0);
  settings.part_bytes = read_quantity("multipart_chunksize", environment("NORIA_S3_MULTIPART_CHUNKSIZE"), 5 * kMiB,
                                      5120 * kMiB, settings.part_bytes);
  settings.concurrency = read_quantity("max_concurrent_requests", environment("NORIA_S3_MAX_CONCURRENT_REQUESTS"), 1,
                                       10'000, settings.concurrency);
  return settings;
}

void check_credentials(const Credentials& credentials, const std::string& source) {
  if (!credentials.key_id.empty() && credentials.secret.empty()) {
    throw BadInput("the credentials in {} have a key id but no secret", source);
  }
  if (std::ranges::any_of(credentials.key_id + credentials.secret + credentials.session_token, is_control)) {
    throw BadInput("the credentials in {} have a line break or another control character in them", source);
  }
}

}  // namespace noria::store
