// What publishers and followers ask of the bucket, and what they do about damage and about other trainers.

#include "noria/sync/adapter_publisher.h"
#include "noria/sync/follower.h"
#include "noria/sync/objects.h"
#include "noria/sync/verify.h"
#include "noria/sync/weight_publisher.h"
#include "simulated_time.h"
#include "support/bucket_fixture.h"
#include "support/random_weights.h"

namespace noria {
namespace {

using ::testing::ElementsAre;
using testing::eventually;
using testing::Fails;
using ::testing::IsEmpty;
using testing::RandomWeights;

const Files kAdapter = {{"adapter_config.json", "{}"}, {"adapter.bin", "weights"}};

RandomWeights small_model() { return RandomWeights({{"embed", Dtype::kBF16, {77, 33}}}, 1); }

class Upkeep : public testing::BucketFixture {
 protected:
  Upkeep() { options.scheduler = &time; }

  void follow(const std::shared_ptr<Bucket>& from) {
    follower.emplace(from,
                     FollowerTarget{.on_adapter = [](const AdapterUpdate&) {},
                                    .weights = served.views(),
                                    .base_folder = {},
                                    .on_weights = [](WeightUpdate& update) { update.patch.commit(); }},
                     FollowerOptions{std::chrono::seconds(5), &time});
    time.pass(Seconds(0));
  }

  void start(Version anchor_interval = 0) {
    trainer.emplace(bucket, trained.views(), WeightPublisherOptions{options, {}, anchor_interval});
    trainer->flush();
  }

  void train(Version version) {
    RandomWeights next = trained;
    next.perturb(0.01);
    trainer->begin_writes();
    trainer->write(0, 0, bytes_of(next[0]));
    trainer->publish(version);
    trainer->flush();
  }

  std::filesystem::path object_of(Version version) const {
    const Manifest manifest = Manifest::parse(read_file(dir / "bucket" / manifest_key(version)), "test");
    return dir / "bucket" / manifest.key_of(manifest.objects.front());
  }

  std::vector<std::string> problems() const {
    std::vector<std::string> found;
    verify(bucket, {}, [&](const Verdict& verdict) {
      if (!verdict.problem.empty()) found.push_back(verdict.problem);
    });
    return found;
  }

  testing::SimulatedTime time{1};
  RandomWeights trained = small_model();
  RandomWeights served = small_model();
  std::optional<WeightPublisher> trainer;
  std::optional<Follower> follower;
};

TEST_F(Upkeep, ASoundObjectIsNotRemovedForReadsThatDisagree) {
  ASSERT_TRUE(bucket->put("key", source_of(bytes_of(std::string_view("sound")))));
  int reads = 0;
  bucket->before_get = [&] { write_file(dir / "bucket/key", ++reads <= 3 ? fmt::format("bad {}", reads) : "sound"); };
  const auto mends = [&] { return mend(*bucket, "key", bytes_of(std::string_view("sound")), [] { ADD_FAILURE(); }); };
  EXPECT_FALSE(mends());
  EXPECT_TRUE(mends());
}

TEST_F(Upkeep, ANudgeTakesNoListingAndAPollOnlyTheNewKeys) {
  AdapterPublisher publisher(bucket, options);
  follow(reader);
  reader->keys_listed = reader->listings = 0;
  for (const Version version : {1, 2, 9}) {
    publisher.publish(version, kAdapter);
    publisher.flush();
    follower->nudge(version);
    time.pass(Seconds(1));
    EXPECT_EQ(follower->status().version, version);
  }
  EXPECT_EQ(reader->listings, 0);
  follower->nudge(1'000'000);
  publisher.publish(20, kAdapter);
  time.pass(Seconds(100));
  EXPECT_EQ(follower->status().version, 20);
  EXPECT_EQ(follower->status().failures, 0);
  EXPECT_LE(reader->listings, 21);
  EXPECT_LE(reader->keys_listed, 1);
}

TEST_F(Upkeep, ANudgedVersionIsFoundThoughAMountShowsItLateAndDoesNotListIt) {
  AdapterPublisher publisher(bucket, options);
  reveal(manifests()[0]);
  follow(mount);
  mount->lists_nothing = true;
  publisher.publish(1, kAdapter);
  publisher.flush();
  follower->nudge(1);
  time.pass(Seconds(2));
  reveal(manifest_key(1));
  time.pass(Seconds(10));
  EXPECT_EQ(follower->status().version, 0);
  reveal(manifests()[1]);
  time.pass(Seconds(6));
  EXPECT_EQ(follower->status().version, 1);
}

TEST_F(Upkeep, AFollowerStillOnVersion0GoesOverToTheNextRun) {
  std::optional<AdapterPublisher> publisher(std::in_place, bucket, options);
  follow(reader);
  ASSERT_NE(follower->status().name, "");
  publisher.reset();
  std::filesystem::remove_all(dir / "bucket");
  options.run_id = "next";
  publisher.emplace(bucket, options).publish(1, kAdapter);
  time.pass(Seconds(6));
  EXPECT_EQ(follower->status().version, 1);
  EXPECT_EQ(follower->status().failures, 0);
}

TEST_F(Upkeep, PruningRarelyListsTheObjectsAndStillFindsOrphans) {
  write_file(dir / "bucket/objects/v3-dead/adapter/adapter.bin", "x");
  write_file(dir / "bucket/objects/v4-dead/adapter/.adapter.bin.0123.partial", "x");
  options.keep_versions = 2;
  AdapterPublisher publisher(bucket, options);
  for (Version version = 1; version <= 50; ++version) {
    publisher.publish(version, kAdapter);
    publisher.flush();
  }
  EXPECT_EQ(bucket->object_listings, 1);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir / "bucket/objects"), {}), 2);
}

TEST_F(Upkeep, SlowPruningHoldsUpNoVersion) {
  options.scheduler = nullptr;
  options.keep_versions = 1;
  bucket->stalls_removal = true;
  AdapterPublisher publisher(bucket, options);
  for (Version version = 1; version <= 5; ++version) {
    publisher.publish(version, kAdapter);
    ASSERT_TRUE(eventually([&] { return publisher.published() == version && bucket->stalled == 1; }));
  }
  bucket->stalls_removal = false;
  publisher.flush();
  EXPECT_THAT(versions(ManifestKind::kAdapter), ElementsAre(5));
}

TEST_F(Upkeep, OwnershipIsCheckedBesideTheUploadsAndBeforeTheManifest) {
  options.scheduler = nullptr;
  bucket->requests_at_once = 8;
  std::atomic<bool> fenced = false;
  options.check_ownership = [&] {
    if (!fenced) return;
    EXPECT_TRUE(eventually([&] { return bucket->stalled == 2; }));
    bucket->stall = nullptr;
    throw Error("taken over");
  };
  AdapterPublisher publisher(bucket, options);
  publisher.flush();
  bucket->stall = "objects";
  fenced = true;
  publisher.publish(1, kAdapter);
  EXPECT_THAT([&] { publisher.flush(); }, Fails<Error>("taken over"));
  EXPECT_THAT(bucket->list(kManifestFolder), ElementsAre(manifest_key(0)));
}

TEST_F(Upkeep, WhatIsDamagedOnItsWayIsWrittenAgain) {
  start();
  bucket->writes_to_cut = 2;
  train(1);
  EXPECT_THAT(problems(), IsEmpty());
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(0));
}

TEST_F(Upkeep, ADeltaThatRotsBringsAnAnchorThoughNoVersionFollows) {
  start();
  for (const Version version : {1, 2, 3}) train(version);
  write_file(object_of(2), "rot");
  follow(reader);
  time.pass(Seconds(20));
  EXPECT_EQ(follower->status().version, 1);
  time.pass(Seconds(20));
  EXPECT_EQ(follower->status().version, 3);
  EXPECT_TRUE(served == trained);
  time.pass(std::chrono::hours(2));
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(0, 3));
}

TEST_F(Upkeep, AnIdlePublisherDoesNotBringADeletedRunBack) {
  start();
  train(1);
  std::filesystem::remove_all(dir / "bucket");
  time.pass(Seconds(100));
  EXPECT_FALSE(std::filesystem::exists(dir / "bucket"));
}

TEST_F(Upkeep, AFollowerCatchesUpSoonAfterALongOutage) {
  AdapterPublisher publisher(bucket, options);
  follow(reader);
  publisher.publish(1, kAdapter);
  publisher.flush();
  const Seconds back_at = time.now() + Seconds(120);
  reader->before_get = [&] {
    if (time.now() >= back_at) return;
    time.pass(Seconds(120));
    throw Retryable("down");
  };
  time.pass(Seconds(140));
  EXPECT_GT(follower->status().failures, 0);
  EXPECT_EQ(follower->status().version, 1);
}

TEST_F(Upkeep, WhileTheWeightsAreWrittenThatAnchorWaitsForTheNextVersion) {
  start();
  train(1);
  write_file(object_of(1), "rot");
  trainer->begin_writes();
  time.pass(Seconds(100));
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(0));
  train(2);
  EXPECT_THAT(versions(ManifestKind::kAnchor), ElementsAre(0, 2));
}

TEST_F(Upkeep, AFencedTrainersLateVersionDisturbsNothing) {
  options.keep_versions = 3;
  start();
  train(1);
  const RandomWeights checkpoint = trained;
  train(2);
  const std::string late = read_file(dir / "bucket" / manifest_key(2));
  bucket->remove(manifest_key(2));
  trainer.reset();
  trained = checkpoint;
  start();
  train(5);
  write_file(dir / "bucket" / manifest_key(2), late);
  EXPECT_THAT(problems(), IsEmpty());
  follow(reader);
  for (const Version version : {6, 7, 8}) train(version);
  EXPECT_THAT(versions(ManifestKind::kDelta), ElementsAre(5, 6, 7, 8));

  // It may even land after all that it needs has been pruned.
  write_file(dir / "bucket" / manifest_key(2), late);
  EXPECT_THAT(problems(), IsEmpty());
  time.pass(Seconds(6));
  EXPECT_TRUE(served == trained);
  EXPECT_EQ(follower->status().failures, 0);
}

TEST_F(Upkeep, NoFlippedBitMakesAnotherManifest) {
  start();
  train(1);
  const std::string text = read_file(dir / "bucket" / manifest_key(1));
  const Manifest original = Manifest::parse(text, "test");
  std::size_t refused = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::string altered = text;
    altered[i] ^= static_cast<char>(1 << i % 3);
    try {
      EXPECT_EQ(Manifest::parse(altered, "test"), original) << altered;
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, text.size() / 2);
}

}  // namespace
}  // namespace noria
