#include "noria/store/s3_settings.h"

#include <algorithm>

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

// Fills in the URL, bucket and prefix, and returns the namespace of an hf:// URL. A malformed URL is not quoted, since
// it may hold credentials.
std::string parse_url(std::string_view url, S3Settings& settings) {
  const bool is_hub = url.starts_with("hf://");
  std::string_view path = url.substr(url.find("://") + 3);
  while (path.ends_with('/')) path.remove_suffix(1);
  settings.url = url.substr(0, path.data() + path.size() - url.data());
  const bool starts_well = !is_hub || take_name(path) == "buckets";
  std::string owner = is_hub ? take_name(path) : "";
  settings.bucket = take_name(path);
  settings.prefix = path.empty() ? "" : fmt::format("{}/", path);
  const std::string framed = '/' + settings.prefix;
  const bool is_odd = std::ranges::any_of(std::initializer_list<const char*>{"//", "/./", "/../", "\\", "?"},
                                          [&](const char* part) { return framed.find(part) != std::string::npos; });
  if (!starts_well || (is_hub && !is_plain_name(owner)) || !is_plain_name(settings.bucket) || is_odd ||
      std::ranges::any_of(framed, is_control)) {
    throw BadInput("the bucket's URL must have the form {}[/PREFIX], with no credentials or query in it",
                   is_hub ? "hf://buckets/NAMESPACE/NAME" : "s3://BUCKET");
  }
  return owner;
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

Credentials checked(Credentials keys, const std::string& source) {
  if (keys.secret.empty()) throw BadInput("the credentials in {} have a key id but no secret", source);
  if (std::ranges::any_of(keys.key_id + keys.secret + keys.session_token, is_control)) {
    throw BadInput("the credentials in {} have a line break or another control character in them", source);
  }
  return keys;
}

// Takes the first credentials whose key id starts so, and returns whether there are any.
bool find_credentials(const Environment& environment, const AwsProfile& profile, std::string_view key_prefix,
                      S3Settings& settings) {
  const auto fits = [&](const std::string& key_id) { return !key_id.empty() && key_id.starts_with(key_prefix); };
  if (const std::string key_id = environment("AWS_ACCESS_KEY_ID"); fits(key_id)) {
    settings.credentials_source = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    settings.credentials =
        [keys = checked({key_id, environment("AWS_SECRET_ACCESS_KEY"), environment("AWS_SESSION_TOKEN")},
                        settings.credentials_source)] { return keys; };
    return true;
  }
  // The keys beside a role are not the ones to use.
  if (!fits(profile.get("aws_access_key_id")) || !profile.get("role_arn").empty()) return false;
  settings.credentials_source = "the AWS profile " + profile.name();
  settings.credentials = [profile, key_prefix, source = settings.credentials_source] {
    AwsProfile now = profile;
    now.reload();
    if (!now.get("aws_access_key_id").starts_with(key_prefix)) now = profile;
    return checked({now.get("aws_access_key_id"), now.get("aws_secret_access_key"), now.get("aws_session_token")},
                   source);
  };
  return true;
}

void configure_aws(const Environment& environment, const AwsProfile& profile, S3Settings& settings) {
  if (!find_credentials(environment, profile, "", settings)) {
    throw BadInput(
        "there are no credentials for {}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put keys in the AWS "
        "profile {}; for a role or single sign-on, `aws configure export-credentials` prints them",
        settings.url, profile.name());
  }
  settings.endpoint = checked_endpoint(first_of({environment("AWS_ENDPOINT_URL_S3"), environment("AWS_ENDPOINT_URL"),
                                                 profile.get("s3.endpoint_url"), profile.get("endpoint_url")}));
  settings.region =
      first_of({environment("AWS_REGION"), environment("AWS_DEFAULT_REGION"), profile.get("region"), settings.region});
  if (!is_plain_name(settings.region)) throw BadInput("'{}' is not the name of an AWS region", settings.region);
  const std::string style = first_of({profile.get("s3.addressing_style"), "auto"});
  if (style != "auto" && style != "path" && style != "virtual") {
    throw BadInput("the AWS setting addressing_style is '{}', and must be auto, path or virtual", style);
  }
  // A dot in the bucket's name would put the host outside AWS's certificate.
  const bool fits_host =
      settings.bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  settings.path_style = style == "auto" ? !settings.endpoint.empty() || !fits_host : style == "path";
}

void configure_gateway(const Environment& environment, const AwsProfile& profile, const std::string& owner,
                       S3Settings& settings) {
  if (!find_credentials(environment, profile, kGatewayKeyPrefix, settings)) {
    throw BadInput("there are no credentials for {}: its S3 gateway needs a key id that starts with {}", settings.url,
                   kGatewayKeyPrefix);
  }
  settings.endpoint =
      checked_endpoint(first_of({environment("NORIA_HF_S3_ENDPOINT"), "https://s3.hf.co"})) + '/' + owner;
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

S3Settings s3_settings(const std::string& url, const Environment& environment) {
  S3Settings settings;
  const std::string owner = parse_url(url, settings);
  const AwsProfile profile(environment);
  if (owner.empty()) {
    configure_aws(environment, profile, settings);
  } else {
    configure_gateway(environment, profile, owner, settings);
  }
  settings.ca_bundle = first_of({environment("AWS_CA_BUNDLE"), profile.get("ca_bundle")});
  settings.max_attempts = read_quantity(
      "max_attempts", first_of({environment("AWS_MAX_ATTEMPTS"), profile.get("max_attempts")}), 1, 1'000'000, 0);
  settings.part_bytes = read_quantity("multipart_chunksize", profile.get("s3.multipart_chunksize"), 5 * kMiB,
                                      5120 * kMiB, settings.part_bytes);
  settings.concurrency = read_quantity("max_concurrent_requests", profile.get("s3.max_concurrent_requests"), 1, 10'000,
                                       settings.concurrency);
  return settings;
}

std::map<std::string, std::string> portable_environment(const std::string& url, const Environment& environment) {
  const S3Settings settings = s3_settings(url, environment);
  const Credentials keys = settings.credentials();
  const bool is_hub = url.starts_with("hf://");
  std::map<std::string, std::string> variables = {
      {"AWS_ACCESS_KEY_ID", keys.key_id},
      {"AWS_SECRET_ACCESS_KEY", keys.secret},
      {"AWS_SESSION_TOKEN", keys.session_token},
      {"AWS_REGION", is_hub ? "" : settings.region},
      {"AWS_ENDPOINT_URL", is_hub ? "" : settings.endpoint},
      {"NORIA_HF_S3_ENDPOINT", is_hub ? environment("NORIA_HF_S3_ENDPOINT") : ""}};
  std::erase_if(variables, [](const auto& variable) { return variable.second.empty(); });
  return variables;
}

bool has_gateway_keys(const Environment& environment) {
  S3Settings settings;
  return find_credentials(environment, AwsProfile(environment), kGatewayKeyPrefix, settings);
}

S3Settings relay_settings(const std::string& url, const std::string& unix_socket, std::size_t part_bytes) {
  S3Settings settings;
  const std::string owner = parse_url(url, settings);
  settings.endpoint = "http://localhost/" + owner;
  settings.unix_socket = unix_socket;
  settings.credentials_source = "HF_TOKEN or the saved login";
  settings.part_bytes = part_bytes;
  settings.poll_interval = kHubPollInterval;
  // The relay says nothing while it uploads a whole object.
  settings.silence = std::chrono::minutes(30);
  return settings;
}

}  // namespace noria::store
