#include <gmock/gmock.h>

#include <deque>

#include "noria/sync/follower.h"
#include "noria/sync/pull.h"
#include "noria/sync/verify.h"
#include "sharded_model.h"
#include "support/bucket_fixture.h"

namespace noria::testing {
namespace {

using ::testing::ElementsAre;

class ShardedSync : public BucketFixture {
 protected:
  ShardedSync() {
    static_cast<PublisherOptions&>(sharded) = options;
    sharded.base_folder = dir / "base";
    save_safetensors(model.live().tensors(), {}, dir / "base/model.safetensors");
    write_file(dir / "base/config.json", "{}");
  }

  ShardedTrainer start_trainer(std::int64_t ranks, bool by_columns = false) {
    return {model, shape.training_split(ranks, by_columns), shape.cuts, {bucket}, sharded};
  }

  void take_step(ShardedTrainer& trainer, Version version) {
    model.perturb(0.03);
    trainer.publish(model, version);
    trainer.flush();
  }

  struct Worker {
    Worker(ShardedSync& test, RandomWeights& model, const Boxes& boxes, const std::filesystem::path& base = {})
        : part(model, boxes), follower(test.reader, base) {
      follower.hold(part.views(), part.boxes);
    }
    std::uint64_t take(Version version) {
      follower.stage(version);
      return follower.commit().bytes;
    }
    LocalPart part;
    ShardFollower follower;
  };

  void expect_sound() {
    const BaseResolver base = local_base(dir / "base");
    verify(reader, base, [](const Verdict& verdict) { EXPECT_EQ(verdict.problem, "") << verdict.version; });
    const TempDir pulled;
    pull(reader, {}, pulled.path(), base);
    EXPECT_EQ(Weights(Checkpoint::open(pulled.path()).tensors()).hash(), model.live().hash());
    EXPECT_EQ(read_file(pulled / "config.json"), "{}");
  }

  const ShardedModel shape{4, 8};
  RandomWeights model{shape.specs, 1};
  RandomWeights other{shape.specs, 2};
  WeightPublisherOptions sharded;
};

TEST_F(ShardedSync, EachWorkerFetchesItsOwnSharesHoweverTheRanksAreSplit) {
  const RandomWeights base = model;
  std::set<std::string> last_hashes;
  for (const auto& [ranks, by_columns] : {std::pair(1, false), {3, false}, {4, true}, {7, true}}) {
    std::filesystem::remove_all(dir / "bucket");
    model = base;
    std::deque<Worker> workers;
    for (const std::uint32_t count : {4, 2, 1}) {
      for (std::uint32_t i = 0; i < count; ++i) workers.emplace_back(*this, model, shape.serving_part(count, i));
    }
    ShardedTrainer trainer = start_trainer(ranks, by_columns);
    for (Version version = 1; version <= 3; ++version) {
      take_step(trainer, version);
      std::vector<std::uint64_t> fetched;
      for (Worker& worker : workers) {
        fetched.push_back(worker.take(version));
        EXPECT_TRUE(worker.part.matches(model));
      }
      EXPECT_EQ(fetched.back(), manifests().back().object_bytes());
      EXPECT_LT(fetched.front(), fetched.back() / 2);
    }
    EXPECT_THAT(versions(ManifestKind::kBase), ElementsAre(0));
    EXPECT_EQ(manifests().back().step, 30);
    last_hashes.insert(manifests().back().id.weights_hash->hex());
    expect_sound();
  }
  EXPECT_EQ(last_hashes.size(), 1);
}

TEST_F(ShardedSync, TilesOfSeveralChunksReportWhereTheyChange) {
  const ShardedModel large(2, 480);
  RandomWeights weights({large.specs[0]}, 3);
  RandomWeights served = weights;
  sharded.base_folder.clear();
  ShardedTrainer trainer(weights, large.training_split(2), large.cuts, {bucket}, sharded);
  RandomWeights before = weights;
  weights.perturb(0.001);
  trainer.publish(weights, 1);
  trainer.flush();

  ShardFollower follower(reader, {});
  follower.hold(served.views(), {{"columns", Box::whole(large.specs[0].shape)}});
  const std::vector<std::int64_t> positions = follower.stage(1).patch.positions(large.specs[0]).value();
  EXPECT_TRUE(served == before);
  for (const std::int64_t i : positions) before[0].replace(2 * i, 2, weights[0], 2 * i, 2);
  EXPECT_TRUE(before == weights && std::ranges::is_sorted(positions) && positions.size() < 6000);
  follower.commit();
  EXPECT_TRUE(served == weights);
}

TEST_F(ShardedSync, AVersionWaitsForEveryRankAndADeadOneIsNamed) {
  sharded.timeout = std::chrono::seconds(2);
  ShardedTrainer trainer = start_trainer(3);
  trainer.flush();
  model.perturb(0.03);
  trainer.publish_on(0, model, 1);
  trainer.publish_on(1, model, 1);
  trainer.ranks[1]->flush();
  EXPECT_THAT([&] { trainer.ranks[0]->flush(); }, Fails<Error>("rank 2", "version 1"));
  EXPECT_EQ(manifests().size(), 1);
}

TEST_F(ShardedSync, ADamagedSectionStopsOnlyItsOwnWorkerWhichKeepsItsWeights) {
  Worker first(*this, model, shape.serving_part(4, 0)), last(*this, model, shape.serving_part(4, 3));
  RandomWeights base = model;
  ShardedTrainer trainer = start_trainer(2);
  take_step(trainer, 1);
  const std::filesystem::path path = dir / "bucket" / manifests().back().part_key(1);
  const std::string sound = read_file(path);
  for (const std::string& damaged :
       {sound.substr(0, sound.size() - 1), sound.substr(0, sound.size() - 1) + char(~sound.back())}) {
    write_file(path, damaged);
    EXPECT_THROW(last.take(1), Corrupt);
    EXPECT_THROW(last.follower.commit(), Error);
    EXPECT_TRUE(last.part.matches(base));
    first.take(1);
  }
  write_file(path, sound);
  last.take(1);
  EXPECT_TRUE(first.part.matches(model) && last.part.matches(model));
}

TEST_F(ShardedSync, NewcomersStartFromAnAnchorAndPruningLeavesNoPart) {
  sharded.anchor_interval = 3;
  sharded.keep_versions = 2;
  ShardedTrainer trainer = start_trainer(3);
  bucket->writes_to_cut = 3;
  for (Version version = 1; version <= 7; ++version) take_step(trainer, version);
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(6));
  for (const std::string& key : bucket->list(kObjectFolder)) EXPECT_GE(version_of_key(key), 6) << key;
  Worker newcomer(*this, other, shape.serving_part(4, 2));
  EXPECT_LT(newcomer.take(7), manifests()[0].object_bytes() / 2 + manifests()[2].object_bytes());
  EXPECT_TRUE(newcomer.part.matches(model));
  expect_sound();
}

TEST_F(ShardedSync, AWholeReplicaFollowsThroughOtherRankCountsAndBothFormats) {
  RandomWeights served = model;
  Follower follower(
      reader, {.on_adapter = {}, .weights = served.views(), .base_folder = {}, .on_weights = [](WeightUpdate& update) {
                 update.patch.commit();
               }});
  Version version = 0;
  const auto expect_level = [&] {
    ASSERT_TRUE(eventually([&] { return follower.status().version == version; })) << follower.status().error;
    EXPECT_TRUE(served == model);
  };
  // The second trainer goes on with a delta, and the third starts a chain.
  for (const std::int64_t ranks : {2, 2, 3}) {
    ShardedTrainer trainer = start_trainer(ranks);
    for (int step = 0; step < 2; ++step) take_step(trainer, ++version);
    expect_level();
  }
  EXPECT_THAT(versions(ManifestKind::kDelta), ElementsAre(1, 2, 3, 4, 6));
  {
    WeightPublisher whole(bucket, model.views(), sharded);
    whole.publish(++version);
    whole.flush();
  }
  expect_level();
  EXPECT_THAT([&] { Worker(*this, model, shape.serving_part(2, 0)).take(version); }, Fails<BadInput>("not sharded"));
  ShardedTrainer trainer = start_trainer(2);
  take_step(trainer, ++version);
  expect_level();
  expect_sound();
}

TEST_F(ShardedSync, AWorkerThatIsSplitAnotherWayIsRefusedOrHoldsWhatCoversIt) {
  ShardedTrainer trainer = start_trainer(2);
  take_step(trainer, 1);
  const Boxes wanted = {{"columns", chunk_of(shape.specs[0].shape, 1, 3, 1)}};
  Worker misfit(*this, other, wanted);
  EXPECT_THAT([&] { misfit.take(1); }, Fails<BadInput>("serving_split", "columns"));
  const Boxes covering = misfit.follower.layout_of(1).covering(wanted);
  EXPECT_EQ(covering.at("columns"), (Box{{0, 8}, {40, 16}}));
  EXPECT_THAT([&] { Worker(*this, other, covering).take(1); }, Fails<BadInput>("not those of the base model"));
  Worker worker(*this, other, covering, dir / "base");
  worker.take(1);
  EXPECT_TRUE(worker.part.matches(model));
}

TEST(ShardLayout, RanksMustCoverEachTensorOnce) {
  const TensorSpec spec{"w", Dtype::kBF16, {4, 6}};
  const auto layout_of = [&](const Box& first, const Box& second, const Cut& cut = {}) {
    return [=] { return ShardLayout::of({{{spec, first}}, {{spec, second}}}, {{"w", cut}}); };
  };
  const Box top{{0, 0}, {2, 6}}, bottom{{2, 0}, {2, 6}};
  const std::string text = layout_of(top, bottom, {3, 1})().serialize();
  EXPECT_EQ(ShardLayout::parse(text, "").serialize(), text);
  EXPECT_THAT(layout_of(top, top), Fails<BadInput>("12 of the 24", "tensor w"));
  EXPECT_THAT(layout_of(top, {{1, 0}, {2, 6}}), Fails<BadInput>("overlap"));
  EXPECT_THAT(layout_of(top, {{3, 0}, {2, 6}}), Fails<BadInput>("[3:5, 0:6]"));
  EXPECT_THAT(layout_of(top, bottom, {4, 1}), Fails<BadInput>("evenly"));
  EXPECT_THAT(layout_of(top, bottom, {2, 2}), Fails<BadInput>("dimension 2"));
  EXPECT_THAT(layout_of(top, bottom, {2, {}, 2}), Fails<BadInput>("worker 2 of 2"));
}

TEST_F(ShardedSync, PruningThatWasCutShortIsNoDamageButAGapIs) {
  sharded.anchor_interval = 4;
  ShardedTrainer trainer = start_trainer(2);
  for (Version version = 1; version <= 4; ++version) take_step(trainer, version);
  bucket->remove(manifest_key(3));
  expect_sound();
  bucket->remove(manifest_key(1));
  std::vector<Version> failed;
  verify(reader, local_base(dir / "base"), [&](const Verdict& verdict) {
    if (!verdict.problem.empty()) failed.push_back(verdict.version);
  });
  EXPECT_THAT(failed, ElementsAre(2));
}

}  // namespace
}  // namespace noria::testing
