#include "noria/weights/change_log.h"

#include <thread>

#include "noria/base/error.h"
#include "support/random_weights.h"
#include "support/throws.h"

namespace noria {
namespace {

using testing::RandomWeights;

// Whatever the writes, the log must encode the very file that comparing with a snapshot gives.
class ChangeLogTest : public ::testing::Test {
 protected:
  // Three threads take turns at slices that line up with nothing.
  void write_slices(ChangeLog& to, RandomWeights& values) {
    constexpr std::size_t kSlice = 5003;
    std::vector<std::jthread> threads(3);
    for (std::size_t thread = 0; thread < threads.size(); ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (std::size_t i = 0; i < values.size(); ++i) {
          const std::size_t width = dtype_bits(live.tensors()[i].dtype) / 8;
          for (std::size_t first = thread * kSlice; first * width < values[i].size(); first += 3 * kSlice) {
            to.write(i, first, slice(bytes_of(values[i]), first * width, kSlice * width));
          }
        }
      });
    }
  }

  void expect_same_as_snapshot() {
    EXPECT_TRUE(weights == next);
    EXPECT_TRUE(text_of(log.encode().bytes()) == text_of(Delta::between(snapshot.live(), live).bytes()));
  }

  RandomWeights snapshot{
      {{"a", Dtype::kBF16, {1'100'001}}, {"b", Dtype::kF32, {40'000}}, {"c", Dtype::kF8E4M3, {70'001}}}, 1};
  RandomWeights weights = snapshot;
  RandomWeights next = snapshot;
  LiveWeights live = weights.live();
  ChangeLog log{live};
};

TEST_F(ChangeLogTest, SpansSeveralStepsFromSparseToDense) {
  for (const double density : {0.001, 0.02, 0.3, 0.6, 0.01}) {
    next.perturb(density);
    write_slices(log, next);
    expect_same_as_snapshot();
  }
}

TEST_F(ChangeLogTest, ChangesThatRevertCostNothing) {
  next.perturb(0.02);
  write_slices(log, next);
  write_slices(log, snapshot);
  EXPECT_EQ(log.encode().header().changed, 0);
}

TEST_F(ChangeLogTest, JoinsAnEarlierLog) {
  for (const auto& [first, second] : {std::pair(0.02, 0.02), {0.02, 0.9}, {0.9, 0.02}, {0.35, 0.35}}) {
    snapshot = next;
    ChangeLog earlier(live);
    next.perturb(first);
    write_slices(earlier, next);
    log = ChangeLog(live);
    next.perturb(second);
    write_slices(log, next);
    log.prepend(std::move(earlier));
    expect_same_as_snapshot();
  }
}

TEST_F(ChangeLogTest, TakesSingleElements) {
  const std::vector<std::int64_t> positions = {0, 16383, 16384, 39'999};
  for (const std::string values : {"0123456789abcdef", "fedcba9876543210"}) {
    log.write_at(1, positions, bytes_of(values));
    for (std::size_t i = 0; i < positions.size(); ++i) next[1].replace(4 * positions[i], 4, values, 4 * i, 4);
    expect_same_as_snapshot();
  }
}

TEST_F(ChangeLogTest, RefusesWritesThatDoNotFit) {
  EXPECT_THROW(log.write(1, 39'999, bytes_of("12345678")), BadInput);
  EXPECT_THROW(log.write(1, 40'001, {}), BadInput);
  EXPECT_THROW(log.write(1, 0, bytes_of("12")), BadInput);
  for (const std::vector<std::int64_t>& positions : {std::vector<std::int64_t>{5, 5}, {-1, 5}, {5, 70'001}, {5}}) {
    EXPECT_THROW(log.write_at(2, positions, bytes_of("12")), BadInput);
  }
  EXPECT_TRUE(weights == snapshot);
}

}  // namespace
}  // namespace noria
