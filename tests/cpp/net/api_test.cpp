#include "noria/net/api.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/net/url.h"

namespace noria::net {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

TEST(Url, ParsesHostPortAndPrefix) {
  EXPECT_EQ(Url::parse("http://replica").str(), "http://replica:80");
  EXPECT_EQ(Url::parse("http://127.0.0.1:8000/").str(), "http://127.0.0.1:8000");
  EXPECT_EQ(Url::parse("https://replica/a").str(), "https://replica:443/a");
  const Url url = Url::parse("http://[::1]:9/a/b/");
  EXPECT_EQ(url.host, "::1");
  EXPECT_EQ(url.str(), "http://[::1]:9/a/b");
}

TEST(Url, RefusesWhatItCannotReach) {
  for (const char* text : {"", "host:80", "http://", "http://:80", "http://h:", "http://h:0", "http://h:65536",
                           "http://h:8x", "http://a b", "http://::1", "http://h?x=1", "https://", "ftp://h"}) {
    EXPECT_THROW(Url::parse(text), BadInput) << text;
  }
  EXPECT_THAT([] { Url::parse("https://me:secret@h"); }, ThrowsMessage<BadInput>(Not(HasSubstr("secret"))));
}

TEST(Url, QueriesSurviveARoundTrip) {
  const Query query{{"a b", "x&y=%z+"}, {"empty", ""}, {"é", "/"}};
  EXPECT_EQ(parse_query(format_query(query).substr(1)), query);
  EXPECT_EQ(parse_query("flag&&a=1+2&bad=%zz%4"), (Query{{"flag", ""}, {"a", "1 2"}, {"bad", "%zz%4"}}));
}

TEST(Api, ErrorBodyIsVllms) {
  EXPECT_EQ(parse_json_object(unknown_model_response("x").body), nlohmann::json::parse(R"({"error": {
      "message": "The model `x` does not exist.", "type": "NotFoundError", "param": "model", "code": 404}})"));
}

TEST(Api, ReadsEveryFormOfErrorMessage) {
  EXPECT_EQ(error_message(error_response(400, "too long")), "too long");
  EXPECT_EQ(error_message(json_response(R"({"error": "Unauthorized"})")), "Unauthorized");
  EXPECT_EQ(error_message(text_response("gateway \xff")), "gateway \uFFFD");
}

TEST(Api, JsonBodyMustBeAShallowObject) {
  const auto nested = [](int depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_NO_THROW(parse_json_object(nested(kMaxJsonDepth)));
  EXPECT_THROW(parse_json_object(nested(kMaxJsonDepth + 1)), BadInput);
  EXPECT_NO_THROW(parse_json_object("{\"a\":\"\\\"" + std::string(100, '[') + "\"}"));
  for (const char* text : {"", "[]", "{", "{} x", "{\"a\":1e999}"})
    EXPECT_THROW(parse_json_object(text), BadInput) << text;
}

}  // namespace
}  // namespace noria::net
