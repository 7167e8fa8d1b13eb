#include "noria/sync/adapter_publisher.h"
#include "noria/sync/follower.h"
#include "support/bucket_fixture.h"

namespace noria {
namespace {

using ::testing::ElementsAre;
using testing::eventually;
using testing::Fails;

Files adapter(Version version) {
  return {{"adapter_config.json", "{}"}, {"adapter_model.safetensors", fmt::format("weights of {}", version)}};
}

class AdapterSync : public testing::BucketFixture {
 protected:
  void publish_through(Version last) {
    AdapterPublisher publisher(bucket, options);
    for (Version version = publisher.published() + 1; version <= last; ++version) {
      publisher.publish(version, adapter(version));
      publisher.flush();
    }
  }

  void follow(std::shared_ptr<Bucket> from) {
    FollowerTarget target;
    target.on_adapter = [this](const AdapterUpdate& update) {
      if (refusing) throw Error("no free slot");
      EXPECT_EQ(update.files, adapter(update.version));
      served.push_back(update.version);
    };
    follower.emplace(std::move(from), target, FollowerOptions{.poll_interval = std::chrono::milliseconds(1)});
  }

  bool reaches(Version version) {
    return eventually([&] { return follower->status().version == version && follower->status().error.empty(); });
  }
  bool reports(const std::string& text) {
    return eventually([&] { return follower->status().error.find(text) != std::string::npos; });
  }

  std::atomic<bool> refusing = false;
  std::vector<Version> served;
  std::optional<Follower> follower;
};

TEST_F(AdapterSync, AFollowerThatStartsFirstGetsEveryVersionUnderItsName) {
  follow(bucket);
  AdapterPublisher publisher(bucket, options);
  for (Version version = 1; version <= 3; ++version) {
    const std::string name = publisher.publish(version, adapter(version));
    ASSERT_TRUE(reaches(version));
    EXPECT_EQ(follower->status().name, name);
  }
  EXPECT_THAT(served, ElementsAre(1, 2, 3));
  EXPECT_EQ(follower->status().failures, 0);
}

TEST_F(AdapterSync, ASlowBucketGetsOnlyTheNewestWaitingVersion) {
  AdapterPublisher publisher(bucket, options);
  bucket->stall = "objects";
  publisher.publish(1, adapter(1));
  ASSERT_TRUE(eventually([&] { return bucket->stalled == 1; }));
  for (Version version = 2; version <= 5; ++version) publisher.publish(version, adapter(version));
  EXPECT_EQ(publisher.published(), 0);
  bucket->stall = nullptr;
  publisher.flush();
  EXPECT_THAT(versions(ManifestKind::kAdapter), ElementsAre(1, 5));
  EXPECT_EQ(manifests().back().parent->version, 1);
}

TEST_F(AdapterSync, TheBucketStaysFlatOver500Versions) {
  options.keep_versions = 3;
  publish_through(500);
  EXPECT_THAT(versions(ManifestKind::kAdapter), ElementsAre(498, 499, 500));
  // The claim and two folders, then for each version a manifest, two folders and two files.
  EXPECT_EQ(std::distance(std::filesystem::recursive_directory_iterator(dir / "bucket"), {}), 3 + 3 * 5);
  follow(bucket);
  ASSERT_TRUE(reaches(500));
  EXPECT_THAT(served, ElementsAre(500));
}

TEST_F(AdapterSync, BackgroundFailuresAndTimeOutsReachTheCaller) {
  options.timeout = std::chrono::milliseconds(10);
  AdapterPublisher publisher(bucket, options);
  bucket->stall = "objects";
  publisher.publish(1, adapter(1));
  EXPECT_THAT([&] { publisher.flush(); }, Fails<Error>("timed out"));
  bucket->full = true;
  bucket->stall = nullptr;
  ASSERT_TRUE(eventually([&] { return Value([&] { publisher.flush(); }, Fails<Error>("no space")); }));
  EXPECT_THAT([&] { publisher.publish(2, adapter(2)); }, Fails<Error>("no space"));
}

TEST_F(AdapterSync, ABucketHoldsOneRunAndOneTrainer) {
  bucket->loses_acknowledgements = true;
  publish_through(1);
  AdapterPublisher first(bucket, options);
  AdapterPublisher second(bucket, options);
  EXPECT_THROW(first.publish(1, adapter(1)), BadInput);
  const std::string name = first.publish(2, adapter(2));
  first.flush();
  EXPECT_NE(second.publish(2, adapter(3)), name);
  EXPECT_THAT([&] { second.flush(); }, Fails<Error>("another trainer"));
  options.run_id = "other";
  EXPECT_THAT([&] { AdapterPublisher(bucket, options); }, Fails<BadInput>("already holds run run"));
}

TEST_F(AdapterSync, TheOldVersionServesUntilTheNewOneIsWhole) {
  publish_through(2);
  const Manifest second = manifests()[2];
  const std::string weights = second.key_of(second.objects[1]);
  reveal(manifests()[1]);
  write_file(dir / "mount" / second.key(), second.serialize().substr(0, 50));
  follow(mount);
  ASSERT_TRUE(reports("cut or malformed"));
  reveal(second.key());
  ASSERT_TRUE(reports("there is no file"));
  reveal(second.key_of(second.objects[0]));
  write_file(dir / "mount" / weights, "weights");
  ASSERT_TRUE(reports("cut short"));
  write_file(dir / "mount" / weights, "weights of 7");
  ASSERT_TRUE(reports("hash"));
  EXPECT_EQ(follower->status().version, 1);
  reveal(weights);
  ASSERT_TRUE(reaches(2));
  EXPECT_THAT(served, ElementsAre(1, 2));
}

TEST_F(AdapterSync, ARefusedVersionIsReportedAndOfferedAgain) {
  publish_through(1);
  refusing = true;
  follow(bucket);
  ASSERT_TRUE(reports("no free slot"));
  EXPECT_EQ(follower->status().version, 0);
  refusing = false;
  EXPECT_TRUE(reaches(1));
}

TEST_F(AdapterSync, AFollowerNeverCrossesIntoAnotherRun) {
  publish_through(1);
  follow(bucket);
  ASSERT_TRUE(reaches(1));
  std::filesystem::remove_all(dir / "bucket");
  options.run_id = "other";
  publish_through(2);
  ASSERT_TRUE(reports("belongs to run other"));
  EXPECT_THAT(served, ElementsAre(1));
}

}  // namespace
}  // namespace noria
