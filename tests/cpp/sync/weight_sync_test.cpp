#include <deque>

#include "noria/sync/follower.h"
#include "noria/sync/pull.h"
#include "noria/sync/verify.h"
#include "noria/sync/weight_publisher.h"
#include "support/bucket_fixture.h"
#include "support/random_weights.h"

namespace noria {
namespace {

using ::testing::ElementsAre;
using testing::eventually;
using testing::Fails;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;
using testing::RandomWeights;

RandomWeights model(unsigned seed = 1) {
  return RandomWeights({{"qkv_proj", Dtype::kBF16, {3, 200, 100}},
                        {"embed", Dtype::kBF16, {77, 33}},
                        {"scale", Dtype::kF32, {}},
                        {"empty", Dtype::kF16, {0}}},
                       seed);
}

struct Replica {
  Replica(std::shared_ptr<Bucket> bucket, RandomWeights start, const std::filesystem::path& base)
      : weights(std::move(start)) {
    FollowerTarget target;
    target.weights = weights.views();
    target.base_folder = base;
    target.on_weights = [this](WeightUpdate& update) {
      if (refusing) return;
      const std::lock_guard lock(committing);
      update.patch.commit();
      EXPECT_EQ(weights.live().hash(), update.weights_hash);
      served.push_back(update.version);
    };
    follower.emplace(std::move(bucket), target, FollowerOptions{.poll_interval = std::chrono::milliseconds(1)});
  }

  bool reaches(Version version) const {
    return eventually([&] { return follower->status().version == version && !follower->status().name.empty(); });
  }
  bool reports(const std::string& text) const {
    return eventually([&] { return follower->status().error.find(text) != std::string::npos; });
  }
  bool holds(const RandomWeights& expected) const {
    const std::lock_guard lock(committing);
    return weights == expected;
  }

  mutable std::mutex committing;
  RandomWeights weights;
  std::atomic<bool> refusing = false;
  std::vector<Version> served;
  std::optional<Follower> follower;
};

class WeightSync : public testing::BucketFixture {
 protected:
  WeightSync() {
    static_cast<PublisherOptions&>(settings) = options;
    settings.keep_versions = 0;
    settings.base_folder = dir / "base";
    save_safetensors(trained.live().tensors(), {}, dir / "base/model.safetensors");
    write_file(dir / "base/config.json", "{}");
    write_file(dir / "base/token", "a secret");
  }

  void start() { publisher.emplace(bucket, trained.views(), settings); }

  void step(double density = 0.01) {
    publisher->begin_writes();
    optimizer.perturb(density);
    for (std::size_t i = 0; i < optimizer.size(); ++i) publisher->write(i, 0, bytes_of(optimizer[i]));
  }

  void train_through(Version last, double density = 0.01) {
    if (!publisher) start();
    for (Version version = publisher->encoded().version + 1; version <= last; ++version) {
      step(density);
      publisher->publish(version);
      publisher->flush();
    }
  }

  Replica& join(std::shared_ptr<Bucket> from, RandomWeights weights = model(), const std::filesystem::path& base = {}) {
    return replicas.emplace_back(std::move(from), std::move(weights), base);
  }

  Manifest manifest(Version version, bool extra_anchor = false) const {
    return Manifest::parse(read_file(dir / "bucket" / manifest_key(version, extra_anchor)), "test");
  }

  void damage(const Manifest& manifest) const {
    const auto path = dir / "bucket" / manifest.key_of(manifest.objects.back());
    std::string content = read_file(path);
    content[content.size() - 9] ^= 1;
    write_file(path, content);
  }

  std::map<Version, std::string> problems() const {
    std::map<Version, std::string> found;
    verify(bucket, resolve_base, [&](const Verdict& verdict) {
      if (!verdict.problem.empty()) found.emplace(verdict.version, verdict.problem);
    });
    return found;
  }

  Hash pulled(Version version) const {
    const testing::TempDir output;
    pull(bucket, version, output.path(), resolve_base);
    EXPECT_EQ(read_file(output / "config.json"), "{}");
    EXPECT_FALSE(std::filesystem::exists(output / "token"));
    return Weights(Checkpoint::open(output.path()).tensors()).hash();
  }

  WeightPublisherOptions settings;
  BaseResolver resolve_base = [this](const std::string&) { return dir / "base"; };
  RandomWeights trained = model();
  RandomWeights optimizer = model();
  std::optional<WeightPublisher> publisher;
  std::deque<Replica> replicas;
};

TEST_F(WeightSync, After200VersionsEveryReplicaHasTheTrainersWeights) {
  settings.keep_versions = 4;
  const Replica& early = join(reader);
  for (Version version = 1; version <= 200; ++version) {
    train_through(version);
    ASSERT_TRUE(early.reaches(version));
  }
  EXPECT_EQ(reader->anchors_fetched, 0);
  EXPECT_EQ(reader->deltas_fetched, 200);
  EXPECT_EQ(early.follower->status().failures, 0);

  const Replica& late = join(reader);
  ASSERT_TRUE(late.reaches(200));
  EXPECT_EQ(reader->anchors_fetched, 1);
  EXPECT_THAT(late.served, ElementsAre(200));
  for (const Replica& replica : replicas) {
    EXPECT_TRUE(replica.holds(optimizer));
    EXPECT_EQ(replica.follower->status().weights_hash, publisher->encoded().weights_hash);
  }
  EXPECT_LT(manifests().size(), 64 + 4);
  EXPECT_THAT(problems(), IsEmpty());
}

TEST_F(WeightSync, AnAnchorComesWhenReplayingCostsMore) {
  train_through(20, 0.3);
  const std::uint64_t size = trained.live().bytes();
  std::vector<Version> expected;
  std::uint64_t cost = 0;
  for (Version version = 1; version <= 20; ++version) {
    cost += manifest(version).object_bytes() + size / 64;
    if (cost <= size) continue;
    expected.push_back(version);
    cost = 0;
  }
  ASSERT_GE(expected.size(), 2);
  EXPECT_EQ(versions(ManifestKind::kAnchor), expected);
  EXPECT_EQ(versions(ManifestKind::kDelta).size(), 20);
}

TEST_F(WeightSync, ALateReplicaTakesTheCheaperPath) {
  settings.anchor_interval = 5;
  train_through(6);
  ASSERT_TRUE(join(reader).reaches(6));
  EXPECT_EQ(reader->anchors_fetched, 0);
  replicas.clear();
  train_through(21, 0.4);
  reader->deltas_fetched = 0;
  ASSERT_TRUE(join(reader).reaches(21));
  EXPECT_EQ(reader->anchors_fetched, 1);
  EXPECT_EQ(reader->deltas_fetched, 1);
}

TEST_F(WeightSync, PruningKeepsEveryKeptVersionWhole) {
  settings.anchor_interval = 4;
  settings.keep_versions = 3;
  std::map<Version, Hash> hashes = {{0, trained.live().hash()}};
  for (Version newest = 1; newest <= 13; ++newest) {
    train_through(newest);
    hashes[newest] = optimizer.live().hash();
    for (const Manifest& kept : manifests()) EXPECT_EQ(pulled(kept.id.version), hashes[kept.id.version]);
  }
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(8, 12));
  EXPECT_THAT(versions(ManifestKind::kDelta), ElementsAre(8, 9, 10, 11, 12, 13));
  EXPECT_EQ(bucket->list(kObjectFolder).size(), 6 + 2 * 2);
  EXPECT_THAT([&] { pulled(7); }, Fails<NotFound>("no version 7", "oldest is 8"));
}

TEST_F(WeightSync, AfterPruningAReplicaJoinsAndTheTrainerResumes) {
  settings.anchor_interval = 4;
  settings.keep_versions = 2;
  train_through(10);
  const Replica& replica = join(reader);
  ASSERT_TRUE(replica.reaches(10));
  start();
  EXPECT_EQ(publisher->encoded().weights_hash, replica.follower->status().weights_hash);
  train_through(11);
  ASSERT_TRUE(replica.reaches(11));
  EXPECT_TRUE(replica.holds(optimizer));
  EXPECT_EQ(reader->anchors_fetched, 1);
}

TEST_F(WeightSync, ATrainerThatResumesFromOlderWeightsStartsFromAnAnchor) {
  train_through(5);
  const RandomWeights checkpoint = trained;
  train_through(7);
  const Replica& replica = join(reader);
  ASSERT_TRUE(replica.reaches(7));
  publisher.reset();
  trained = checkpoint;
  start();
  EXPECT_THAT([&] { publisher->publish(6); }, Fails<BadInput>("from 8"));
  train_through(9);
  ASSERT_TRUE(replica.reaches(9));
  EXPECT_TRUE(replica.holds(optimizer));
  EXPECT_EQ(manifest(8).kind, ManifestKind::kAnchor);
  EXPECT_THAT(problems(), IsEmpty());
}

TEST_F(WeightSync, ASlowBucketMergesVersions) {
  start();
  bucket->stall = "objects";
  for (Version version = 1; version <= 30; ++version) {
    step();
    publisher->publish(version, version == 10);
    ASSERT_TRUE(eventually([&] { return bucket->stalled == 1; }));
  }
  publisher->encoded();
  bucket->stall = nullptr;
  publisher->flush();
  EXPECT_THAT(versions(ManifestKind::kDelta), ElementsAre(1, 10, 30));
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(10));
  EXPECT_EQ(pulled(30), optimizer.live().hash());
  EXPECT_THAT(problems(), IsEmpty());
}

TEST_F(WeightSync, DeltasDoNotWaitForAnAnchor) {
  settings.anchor_interval = 1;
  start();
  bucket->stall = "/anchor/";
  for (Version version = 1; version <= 4; ++version) {
    step();
    publisher->publish(version);
    ASSERT_TRUE(eventually([&] { return publisher->published() == version; }));
  }
  bucket->stall = nullptr;
  publisher->flush();
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(1));
}

TEST_F(WeightSync, TheOldVersionServesWhileADeltaIsLateOrShort) {
  train_through(1);
  const Manifest first = manifest(1);
  const std::string key = first.key_of(first.objects[0]);
  reveal(manifest(0));
  reveal(first.key());
  const Replica& replica = join(mount);
  ASSERT_TRUE(replica.reports("there is no file"));
  write_file(dir / "mount" / key, read_file(dir / "bucket" / key).substr(0, 700));
  ASSERT_TRUE(replica.reports("cut short"));
  EXPECT_TRUE(replica.holds(model()));
  reveal(key);
  ASSERT_TRUE(replica.reaches(1));
  EXPECT_TRUE(replica.holds(optimizer));
}

TEST_F(WeightSync, ACorruptedASkippedAndARepeatedDeltaAreReportedAndSurvived) {
  settings.anchor_interval = 3;
  train_through(7);
  damage(manifest(2));
  const Replica& replica = join(mount);
  const auto deliver = [&](Version version, bool extra_anchor = false) { reveal(manifest(version, extra_anchor)); };
  for (const Version version : {0, 1, 2, 3}) deliver(version);
  ASSERT_TRUE(replica.reports("does not match its manifest's hash"));
  EXPECT_EQ(replica.follower->status().version, 1);
  deliver(3, true);
  ASSERT_TRUE(replica.reaches(3));

  deliver(5);
  ASSERT_TRUE(replica.reports("version 4 is missing"));
  EXPECT_EQ(replica.follower->status().version, 3);
  deliver(6, true);
  ASSERT_TRUE(replica.reaches(6));

  deliver(6);
  write_file(dir / "mount" / manifest_key(7), manifest(6).serialize());
  ASSERT_TRUE(replica.reports("is a copy of"));
  deliver(7);
  ASSERT_TRUE(replica.reaches(7));
  EXPECT_TRUE(replica.holds(optimizer));
  EXPECT_THAT(problems(), ElementsAre(Pair(2, HasSubstr("hash")), Pair(3, HasSubstr("without its parent"))));
}

TEST_F(WeightSync, ADamagedAnchorIsBypassed) {
  settings.anchor_interval = 2;
  train_through(5);
  damage(manifest(4, true));
  EXPECT_EQ(pulled(5), optimizer.live().hash());
  EXPECT_THAT(problems(), ElementsAre(Pair(4, HasSubstr("model.safetensors"))));
}

TEST_F(WeightSync, WeightsThatMatchNoVersionAreRestoredFromTheBaseOrLeftAlone) {
  train_through(2);
  const Replica& stranger = join(reader, model(2));
  ASSERT_TRUE(stranger.reports("not those of the base model, org/model"));
  EXPECT_TRUE(stranger.holds(model(2)));
  ASSERT_TRUE(join(reader, RandomWeights({{"embed", Dtype::kBF16, {4}}}, 1), dir / "base")
                  .reports("tensor embed is BF16 [77, 33]"));

  Replica& replica = join(reader, model(2), dir / "base");
  ASSERT_TRUE(replica.reaches(2));
  replica.weights[0][1001] ^= 4;
  train_through(3);
  replica.follower->nudge();
  ASSERT_TRUE(replica.reaches(3));
  EXPECT_TRUE(replica.holds(optimizer));
}

TEST_F(WeightSync, AnUncommittedVersionIsReportedAndOfferedAgain) {
  Replica& replica = join(reader);
  replica.refusing = true;
  train_through(1);
  ASSERT_TRUE(replica.reports("version 1 was staged but not committed"));
  EXPECT_TRUE(replica.holds(model()));
  replica.refusing = false;
  EXPECT_TRUE(replica.reaches(1));
}

TEST_F(WeightSync, TheBaseMayHaveOtherTensorsButNotOtherValues) {
  std::vector<TensorView> tensors = trained.live().tensors();
  tensors.push_back({{"lm_head", Dtype::kU8, {2}}, bytes_of("ab")});
  save_safetensors(tensors, {}, dir / "base/model.safetensors");
  train_through(1);
  EXPECT_EQ(manifest(0).kind, ManifestKind::kBase);
  EXPECT_EQ(pulled(1), optimizer.live().hash());

  save_safetensors(model(2).live().tensors(), {}, dir / "base/model.safetensors");
  EXPECT_THAT([&] { pulled(1); }, Fails<BadInput>("not those of the run's base model"));
  publisher.reset();
  std::filesystem::remove_all(dir / "bucket");
  train_through(1);
  EXPECT_EQ(manifest(0).kind, ManifestKind::kAnchor);
  EXPECT_EQ(pulled(1), optimizer.live().hash());
}

TEST_F(WeightSync, WritesOutOfTurnAreCaught) {
  train_through(1);
  EXPECT_THAT([&] { publisher->write(0, 0, bytes_of("ab")); }, Fails<Error>("begin_writes"));
  step();
  trained[0][5] ^= 1;
  publisher->publish(2);
  EXPECT_THAT([&] { publisher->begin_writes(); }, Fails<Error>("other than through the publisher"));
  EXPECT_EQ(publisher->published(), 1);
}

}  // namespace
}  // namespace noria
