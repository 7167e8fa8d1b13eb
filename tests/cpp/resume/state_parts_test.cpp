#include "noria/resume/state_parts.h"

#include <gtest/gtest.h>

#include <numeric>

#include "noria/resume/checkpoint_writer.h"
#include "support/bucket_fixture.h"

namespace noria::resume {
namespace {

// Three ranks, of which the last has no row of "short" and only the first has the scalar.
class ShardedCheckpoints : public testing::BucketFixture {
 protected:
  ShardedCheckpoints() { std::iota(values.begin(), values.end(), 0.F); }

  TensorView rows(const std::string& name, Shape shape, std::size_t first) const {
    const TensorSpec spec{name, parse_dtype("F32").value(), std::move(shape)};
    return {spec, std::as_bytes(std::span(values).subspan(first, spec.elements()))};
  }

  std::vector<TensorView> part_of(std::size_t rank) const {
    std::vector<TensorView> part{rows("long", {rank < 2 ? 2 : 1, 3}, 6 * rank),
                                 rows("short", {rank < 2 ? 1 : 0}, 15 + rank)};
    if (rank == 0) part.push_back(rows("scalar", {}, 17));
    return part;
  }

  std::string whole(std::int64_t steps) const {
    const std::vector<TensorView> tensors{rows("long", {5, 3}, 0), rows("short", {2}, 15), rows("scalar", {}, 17)};
    return serialize_safetensors(tensors, state_metadata(steps));
  }

  HeldParts copy() {
    const std::vector<StatePart> parts{{part_of(0), step}, {part_of(1), step}, {part_of(2), step}};
    return {[this, parts](const std::string& folder, bool read_back) {
      std::vector<ObjectRef> stored;
      for (std::size_t rank = 0; rank < parts.size(); ++rank) {
        if (rank == dead_rank) throw Error("lost a rank");
        stored.push_back(parts[rank].upload(*bucket, folder, part_file(rank, parts.size()), read_back));
      }
      return stored;
    }};
  }

  CheckpointWriter writer_of(const CheckpointOptions& settings) {
    return {std::make_shared<Lease>(bucket, LeaseRequest{.resume = true}), settings, nullptr, [&] { return copy(); }};
  }

  void save_next(CheckpointWriter& writer) {
    const auto gather = [this](const ByteSink& sink) {
      if (dead_rank) throw Error("lost a rank");
      ++gathers;
      sink(bytes_of(whole(step)));
    };
    writer.save({.step = ++step}, gather, *mount);
  }

  std::string newest() { return std::string(text_of(read_newest_checkpoint({bucket, mount}).value().state.bytes)); }

  std::array<float, 18> values{};
  std::int64_t step = 0;
  std::optional<std::size_t> dead_rank;
  int gathers = 0;
};

TEST_F(ShardedCheckpoints, ThePartsJoinToTheWholeStateOrGoToALoader) {
  CheckpointWriter writer = writer_of({});
  save_next(writer);
  EXPECT_EQ(newest(), whole(1));
  EXPECT_EQ(gathers, 0);

  std::size_t offered = 0;
  const auto load = [&](const Snapshot& found) { offered = found.state_files.size(); };
  EXPECT_TRUE(read_newest_checkpoint({bucket}, true, {}, load).value().state.bytes.empty());
  EXPECT_EQ(offered, 3);
}

TEST_F(ShardedCheckpoints, ADeadRankLosesNoFinishedOneAndItsLeftoversArePruned) {
  CheckpointWriter first = writer_of({.save_total_limit = 1});
  save_next(first);
  dead_rank = 2;
  EXPECT_THAT([&] { save_next(first); }, testing::Fails<Error>("lost a rank"));
  EXPECT_EQ(newest(), whole(1));
  EXPECT_EQ(bucket->list("checkpoints/000001-0000000002-2").size(), 2);

  dead_rank.reset();
  CheckpointWriter second = writer_of({.save_total_limit = 1});
  save_next(second);
  EXPECT_THAT(bucket->list("checkpoints"), ::testing::Each(::testing::StartsWith("checkpoints/000002-")));
  EXPECT_THAT([&] { save_next(first); }, testing::Fails<Error>("taken over"));
  EXPECT_EQ(newest(), whole(3));
}

TEST_F(ShardedCheckpoints, OneWithADamagedPartIsPassedOver) {
  CheckpointWriter writer = writer_of({});
  save_next(writer);
  save_next(writer);
  const CheckpointId id = list_checkpoints(*bucket).back();
  write_file(dir / "bucket" / id.folder() / part_file(1, 3), "cut");
  EXPECT_THAT([&] { read_checkpoint(bucket, id, false).verify_state(); }, testing::Fails<Corrupt>("00002-of-00003"));
  EXPECT_EQ(newest(), whole(1));
}

TEST_F(ShardedCheckpoints, ACutPartDoesNotReplaceTheOnlyOneAndTheFallbackIsWhole) {
  CheckpointWriter writer = writer_of({.save_total_limit = 1});
  save_next(writer);
  bucket->writes_to_cut = 1;
  EXPECT_THAT([&] { save_next(writer); }, testing::Fails<Error>("is only in"));
  EXPECT_EQ(text_of(read_newest_checkpoint({bucket}).value().state.bytes), whole(1));
  EXPECT_EQ(newest(), whole(2));
}

TEST_F(ShardedCheckpoints, PartsThatDoNotFitTogetherAreCorrupt) {
  const std::string first = serialize_safetensors(part_of(0), {});
  for (const std::vector<TensorView>& tensors :
       {std::vector{rows("long", {2, 3}, 0)}, {rows("long", {3, 2}, 0), rows("short", {1}, 0)}, part_of(0)}) {
    const std::string other = serialize_safetensors(tensors, {});
    const std::vector parts{Safetensors::parse(bytes_of(first), "one"), Safetensors::parse(bytes_of(other), "two")};
    EXPECT_THAT([&] { join_parts(parts); }, testing::Fails<Corrupt>("two lacks"));
  }
}

}  // namespace
}  // namespace noria::resume
