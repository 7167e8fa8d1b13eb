// What is decided before any request is sent. tests/python/test_s3.py has the requests, on a real server.

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/store/http_pool.h"
#include "noria/store/pacing.h"
#include "support/temp_dir.h"
#include "support/throws.h"

namespace noria::store {
namespace {

using testing::Fails;

class Settings : public ::testing::Test {
 protected:
  S3Settings of(const std::string& url) { return s3_settings(url, environment); }

  testing::TempDir home;
  std::map<std::string, std::string> variables = {
      {"HOME", home.path()}, {"AWS_ACCESS_KEY_ID", "AKIA"}, {"AWS_SECRET_ACCESS_KEY", "secret"}};
  Environment environment = [this](const std::string& name) { return variables[name]; };
};

TEST_F(Settings, AddressesAreThoseOfAwsUnlessThereIsAnEndpoint) {
  EXPECT_EQ(of("s3://runs").address(), "https://runs.s3.us-east-1.amazonaws.com");
  EXPECT_EQ(of("s3://runs/").prefix, "");
  EXPECT_EQ(of("s3://runs/a/b/").prefix, "a/b/");
  EXPECT_EQ(of("s3://runs/a/b/").url, "s3://runs/a/b");
  variables["AWS_DEFAULT_REGION"] = "cn-north-1";
  EXPECT_EQ(of("s3://runs").address(), "https://runs.s3.cn-north-1.amazonaws.com.cn");
  variables["AWS_REGION"] = "eu-west-3";
  EXPECT_EQ(of("s3://my.runs").address(), "https://s3.eu-west-3.amazonaws.com/my.runs");
  variables["AWS_ENDPOINT_URL"] = "https://store.example:9000/";
  EXPECT_EQ(of("s3://runs").address(), "https://store.example:9000/runs");
  variables["AWS_ENDPOINT_URL_S3"] = "http://other.example";
  EXPECT_EQ(of("s3://runs").address(), "http://other.example/runs");
}

TEST_F(Settings, TheGatewayGetsOnlyKeysOfItsOwn) {
  const std::string url = "hf://buckets/user/runs/one";
  EXPECT_FALSE(has_gateway_keys(environment));
  EXPECT_THAT([&] { of(url); }, Fails<BadInput>("HFAK"));
  write_file(home / ".aws/credentials", "[default]\naws_access_key_id = HFAK1\naws_secret_access_key = s\n");
  variables["AWS_ENDPOINT_URL"] = "https://store.example";
  variables["AWS_REGION"] = "eu-west-3";
  const S3Settings settings = of(url);
  EXPECT_EQ(settings.address(), "https://s3.hf.co/user/runs");
  EXPECT_EQ(settings.region, "us-east-1");
  EXPECT_EQ(settings.prefix, "one/");
  write_file(home / ".aws/credentials", "[default]\naws_access_key_id = AKIA\naws_secret_access_key = t\n");
  EXPECT_EQ(settings.credentials(), (Credentials{"HFAK1", "s", ""}));
}

TEST_F(Settings, ProfilesAreReadAsTheAwsToolsReadThem) {
  write_file(home / ".aws/config",
             "\xEF\xBB\xBF# A comment\r\n[default]\r\nregion = wrong\r\n[profile gpu]\r\n  s3 =\r\n"
             "    addressing_style = virtual\r\n    multipart_chunksize = 64MB\r\n  Region=auto\r\n"
             "services = r2\r\naws_access_key_id = old\r\n[services r2]\r\nsts =\r\n endpoint_url = https://wrong\r\n"
             "s3 =\r\n\tendpoint_url = https://r2.example");
  write_file(home / "keys", "[gpu]\naws_access_key_id = id\naws_secret_access_key = a=b\naws_session_token = t\n");
  variables["AWS_SHARED_CREDENTIALS_FILE"] = "~/keys";
  variables["AWS_PROFILE"] = "gpu";
  EXPECT_EQ(of("s3://runs").credentials().key_id, "AKIA");
  variables.erase("AWS_ACCESS_KEY_ID");
  const S3Settings settings = of("s3://runs");
  EXPECT_EQ(settings.credentials(), (Credentials{"id", "a=b", "t"}));
  EXPECT_EQ(settings.address(), "https://runs.r2.example");
  EXPECT_EQ(settings.region, "auto");
  EXPECT_EQ(settings.part_bytes, 64 << 20);
}

TEST_F(Settings, MistakesAreNamedAndSecretsAreNot) {
  for (const char* url : {"s3://", "s3:///a", "s3://id:secret@runs", "s3://runs//a", "s3://runs/../a",
                          "s3://runs/a?secret", "hf://user/runs", "hf://buckets/user"}) {
    EXPECT_THAT([&] { of(url); }, AllOf(Fails<BadInput>("must have the form"), Not(Fails<Error>("secret")))) << url;
  }
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"[default]\nsecret", "line 2 of"},
      {"[default]\nendpoint_url = https://id:secret@host", "endpoint must"},
      {"[default]\nendpoint_url = host:9000", "endpoint must"},
      {"[default]\nregion = evil.example/", "not the name of an AWS region"},
      {"[default]\ns3 =\n multipart_chunksize = 1MB", "multipart_chunksize is '1MB'"},
      {"[default]\ns3 =\n addressing_style = dns", "addressing_style"},
      {std::string("\xFF\xFE[\0", 4), "not UTF-8"}};
  for (const auto& [config, complaint] : mistakes) {
    write_file(home / ".aws/config", config);
    EXPECT_THAT([&] { of("s3://runs"); }, AllOf(Fails<BadInput>(complaint), Not(Fails<Error>("secret"))));
  }
  write_file(home / ".aws/config", "");
  variables["AWS_SESSION_TOKEN"] = "a\r\nHost: b";
  EXPECT_THAT([&] { of("s3://runs"); }, Fails<BadInput>("line break"));
  variables["AWS_PROFILE"] = "gpu";
  EXPECT_THAT([&] { of("s3://runs"); }, Fails<BadInput>("profile gpu is in neither"));
}

// When the last of a request's attempts starts, if all of them fail.
Seconds last_attempt(Backoff backoff, Seconds asked, double chance) {
  Seconds now{};
  while (const std::optional<Seconds> pause = backoff.after_failure(now, asked, chance)) now += *pause;
  return now;
}

TEST(Pacing, BackoffGrowsWithJitterAndEnds) {
  const Backoff backoff(Seconds(120), 0);
  EXPECT_NEAR(last_attempt(backoff, Seconds(0), 0).count(), 121.5, 1.5);
  EXPECT_NEAR(last_attempt(backoff, Seconds(1e9), 1).count(), 721.5, 1.5);
  EXPECT_DOUBLE_EQ(last_attempt(Backoff(Seconds(120), 4), Seconds(0), 1).count(), 0.05 + 0.1 + 0.2);
  EXPECT_DOUBLE_EQ(last_attempt(Backoff(Seconds(120), 4), Seconds(0), 0).count(), (0.05 + 0.1 + 0.2) / 2);
  EXPECT_EQ(parse_retry_after("7"), Seconds(7));
  EXPECT_LT(parse_retry_after("Wed, 21 Oct 2015 07:28:00 GMT").value(), Seconds(0));
  EXPECT_EQ(parse_retry_after(""), std::nullopt);
}

TEST(Pacing, FiftyPollersLeaveTheTrainerSomeOfTheQuota) {
  constexpr int kWindow = 300;
  int remaining = 1000;
  std::vector<Seconds> next_poll(50);
  for (int now = 0; now < kWindow; ++now) {
    for (Seconds& next : next_poll) {
      if (next > Seconds(now)) continue;
      const auto quota = Quota::parse(fmt::format(R"("api";r={};t={})", --remaining, kWindow - now));
      next = Seconds(now) + std::max(Seconds(5), quota.value().poll_interval());
    }
  }
  EXPECT_GT(remaining, 100);
}

}  // namespace
}  // namespace noria::store
