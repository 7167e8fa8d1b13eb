#include "noria/rollout/served_versions.h"

#include <gtest/gtest.h>

namespace noria::rollout {
namespace {

net::ListedModel model(std::string name, Version version, bool everywhere = true) {
  return {.name = std::move(name), .version = version, .on_every_replica = everywhere};
}

TEST(ServedVersions, ANewVersionWaitsForTheOtherReplicasUpToTheGrace) {
  ServedVersions served(Seconds(2));
  served.update({model("base", 0), model("a", 1, false)}, Seconds(0));
  EXPECT_EQ(served.newest(9, Seconds(1))->model, "base");
  served.update({model("base", 0), model("a", 1), model("b", 3, false)}, Seconds(1));
  EXPECT_EQ(served.newest(9, Seconds(1))->model, "a");
  served.update({model("base", 0), model("a", 1), model("b", 3, false)}, Seconds(3));
  EXPECT_EQ(served.newest(9, Seconds(3))->model, "b");
  EXPECT_TRUE(served.passed(2));
  EXPECT_FALSE(served.passed(1));
  EXPECT_FALSE(served.passed(4));
}

TEST(ServedVersions, FullWeightsThatOutrunTheGraceStillAdvance) {
  ServedVersions served(Seconds(2));
  for (Version version = 1; version <= 5; ++version) served.update({model("base", version, false)}, Seconds(version));
  EXPECT_EQ(served.newest(9, Seconds(5))->version, 3);
  EXPECT_FALSE(served.exactly(3, Seconds(5)));
}

TEST(ServedVersions, NeverAheadOfTheTrainerAndNeverBack) {
  ServedVersions served(Seconds(0));
  served.update({model("base", 0), model("a", 1), model("b", 2), {.name = "loaded by path"}}, {});
  EXPECT_EQ(served.newest(1, {})->model, "a");
  served.update({model("base", 0)}, {});
  EXPECT_FALSE(served.newest(1, {}));
}

}  // namespace
}  // namespace noria::rollout
