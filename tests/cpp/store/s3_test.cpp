// What is decided before any request is sent. tests/python/test_s3.py has the requests, on a real server.

#include "noria/base/error.h"
#include "noria/store/http_pool.h"
#include "noria/store/pacing.h"
#include "support/throws.h"

namespace noria::store {
namespace {

using testing::Fails;

class Settings : public ::testing::Test {
 protected:
  S3Settings of(const std::string& url) { return s3_settings(url, environment); }

  std::map<std::string, std::string> variables = {{"AWS_ACCESS_KEY_ID", "AKIA"}, {"AWS_SECRET_ACCESS_KEY", "secret"}};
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
  EXPECT_THAT([&] { of(url); }, Fails<BadInput>("HFAK"));
  variables["AWS_ACCESS_KEY_ID"] = "HFAK1";
  variables["AWS_ENDPOINT_URL"] = "https://store.example";
  variables["AWS_REGION"] = "eu-west-3";
  const S3Settings settings = of(url);
  EXPECT_EQ(settings.address(), "https://s3.hf.co/user/runs");
  EXPECT_EQ(settings.region, "us-east-1");
  EXPECT_EQ(settings.prefix, "one/");
}

TEST_F(Settings, VariablesGiveWhatAProfileWould) {
  variables.insert({{"AWS_ENDPOINT_URL", "https://r2.example"},
                    {"AWS_SESSION_TOKEN", "t"},
                    {"NORIA_S3_ADDRESSING_STYLE", "virtual"},
                    {"NORIA_S3_MULTIPART_CHUNKSIZE", "64MB"},
                    {"NORIA_S3_MAX_CONCURRENT_REQUESTS", "3"}});
  const S3Settings settings = of("s3://runs");
  EXPECT_TRUE(settings.credentials.has_keys_of({"AKIA", "secret", "t"}));
  EXPECT_EQ(settings.address(), "https://runs.r2.example");
  EXPECT_EQ(settings.part_bytes, 64 << 20);
  EXPECT_EQ(settings.concurrency, 3);
}

TEST_F(Settings, MistakesAreNamedAndSecretsAreNot) {
  for (const char* url : {"s3://", "s3:///a", "s3://id:secret@runs", "s3://runs//a", "s3://runs/../a",
                          "s3://runs/a?secret", "hf://user/runs", "hf://buckets/user", "gs://runs", ""}) {
    EXPECT_THAT([&] { of(url); }, AllOf(Fails<BadInput>("must have the form"), Not(Fails<Error>("secret")))) << url;
  }
  const std::vector<std::array<std::string, 3>> mistakes = {
      {"AWS_ENDPOINT_URL", "https://id:secret@host", "endpoint must"},
      {"AWS_ENDPOINT_URL", "host:9000", "endpoint must"},
      {"AWS_REGION", "evil.example/", "not the name of an AWS region"},
      {"NORIA_S3_MULTIPART_CHUNKSIZE", "1MB", "multipart_chunksize is '1MB'"},
      {"NORIA_S3_ADDRESSING_STYLE", "dns", "addressing_style"},
      {"AWS_ACCESS_KEY_ID", "", "no credentials"}};
  for (const auto& [name, value, complaint] : mistakes) {
    variables[name] = value;
    EXPECT_THAT([&] { of("s3://runs"); }, AllOf(Fails<BadInput>(complaint), Not(Fails<Error>("secret"))));
    variables.erase(name);
  }
  EXPECT_THAT([] { check_credentials({"id", "s", "a\r\nHost: b"}, "a file"); }, Fails<BadInput>("line break"));
  EXPECT_THAT([] { check_credentials({"id", "", ""}, "a file"); }, Fails<BadInput>("no secret"));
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
