#include "noria/metrics/log.h"

#include <gtest/gtest.h>

#include <cmath>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "support/temp_dir.h"

namespace noria::metrics {
namespace {

TEST(Log, FlushesOneObjectALineWithoutNonFiniteValues) {
  const testing::TempDir folder;
  Log log(folder / "run/metrics.jsonl");
  log.append(3, {{"reward", 0.5}, {"kl", NAN}, {"ratio", INFINITY}, {"step", 9}});
  EXPECT_EQ(read_file(folder / "run/metrics.jsonl"), "{\"step\":3,\"reward\":0.5}\n");
}

TEST(Log, StartsANewLineAfterACutOne) {
  const testing::TempDir folder;
  write_file(folder / "metrics.jsonl", "{\"step\":1,\"rew");
  Log(folder / "metrics.jsonl").append(2, {});
  Log(folder / "metrics.jsonl").append(3, {});
  EXPECT_EQ(read_file(folder / "metrics.jsonl"), "{\"step\":1,\"rew\n{\"step\":2}\n{\"step\":3}\n");
}

TEST(Log, RefusesAPathThatCannotBeWritten) {
  const testing::TempDir folder;
  EXPECT_THROW(Log{folder.path()}, Error);
}

}  // namespace
}  // namespace noria::metrics
