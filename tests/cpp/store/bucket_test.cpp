#include "noria/store/bucket.h"

#include <atomic>
#include <thread>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/store/mounts.h"
#include "support/temp_dir.h"
#include "support/throws.h"

namespace noria {
namespace {

using ::testing::ElementsAre;
using testing::Fails;
using ::testing::IsEmpty;

class BucketTest : public ::testing::Test {
 protected:
  bool put(const std::string& key, const std::string& content) {
    return bucket->put(key, source_of(bytes_of(content)));
  }
  std::string get(const std::string& key) {
    std::string content;
    bucket->get(key, [&](Bytes piece) { content += text_of(piece); });
    return content;
  }

  testing::TempDir dir;
  std::shared_ptr<Bucket> bucket = open_bucket("file://" + (dir / "bucket").string());
};

TEST_F(BucketTest, StreamsObjectsOfAnySize) {
  std::string large(300'001, 'x');
  large.back() = 'y';
  ASSERT_TRUE(put("a/large", large));
  ASSERT_TRUE(put("a/empty", ""));
  EXPECT_EQ(get("a/large"), large);
  EXPECT_EQ(get("a/empty"), "");
  EXPECT_THROW(get("a/missing"), NotFound);
}

TEST_F(BucketTest, OneOfManyRacingWritersWins) {
  std::atomic<int> wins = 0;
  std::atomic<int> winner = -1;
  {
    std::vector<std::jthread> writers(8);
    for (int i = 0; i < 8; ++i) {
      writers[i] = std::jthread([&, i] {
        if (!put("a/key", std::to_string(i))) return;
        ++wins;
        winner = i;
      });
    }
  }
  EXPECT_EQ(wins, 1);
  EXPECT_EQ(get("a/key"), std::to_string(winner));
}

TEST_F(BucketTest, AnUnfinishedUploadIsInvisibleAndLeavesNothing) {
  const auto content = [&](const ByteSink& sink) {
    sink(bytes_of("half"));
    EXPECT_THAT(bucket->list("a"), IsEmpty());
    throw Retryable("cut");
  };
  EXPECT_THROW(static_cast<void>(bucket->put("a/key", content)), Retryable);
  EXPECT_TRUE(std::filesystem::is_empty(dir / "bucket/a"));
}

TEST_F(BucketTest, ListsInByteOrderAndRemovesEmptyFolders) {
  EXPECT_THAT(bucket->list("a"), IsEmpty());
  for (const char* key : {"a/z", "a/b/c/2", "a/b/c/10", "ab/1"}) ASSERT_TRUE(put(key, "x"));
  EXPECT_THAT(bucket->list("a"), ElementsAre("a/b/c/10", "a/b/c/2", "a/z"));
  for (const char* key : {"a/b/c/2", "a/b/c/10", "a/b/c/10"}) bucket->remove(key);
  EXPECT_THAT(bucket->list("a"), ElementsAre("a/z"));
  EXPECT_FALSE(std::filesystem::exists(dir / "bucket/a/b"));
}

TEST_F(BucketTest, AWriterIsNotHurtByAnotherThatEmptiesItsFolder) {
  std::atomic<bool> done = false;
  const std::jthread other([&] {
    while (!done) bucket->remove("a/b/c/other");
  });
  for (int round = 0; round < 300; ++round) {
    EXPECT_NO_THROW(EXPECT_TRUE(put("a/b/c/mine", "x")));
    bucket->remove("a/b/c/mine");
  }
  done = true;
}

TEST_F(BucketTest, RefusesKeysThatAreNotPlain) {
  for (const char* key : {"", "/a", "a/", "a//b", "../a", "a/../b", "a/.b", "a b"}) {
    EXPECT_THROW(put(key, "x"), BadInput) << key;
  }
}

TEST_F(BucketTest, RefusesBadPlacesWithoutQuotingTheUrl) {
  EXPECT_THAT([] { open_bucket("s3://key:secret@name/run"); }, Fails<BadInput>("s3://"));
  EXPECT_THAT([] { open_bucket("s3://key:secret@name/run"); }, Not(Fails<BadInput>("secret")));
  EXPECT_THAT([] { open_bucket("gs://name/run"); }, Fails<BadInput>("gs:// buckets are not supported"));
  write_file(dir / "file", "x");
  EXPECT_THAT([&] { open_bucket(dir / "file/below")->check_writable(); }, Fails<BadInput>("is a file"));
  EXPECT_THAT([&] { open_bucket(dir / "file"); }, Fails<BadInput>("not a folder"));
}

TEST(Mounts, OnlyAFolderOnHfMountLags) {
  const testing::TempDir dir;
  write_file(dir / "table",
             "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
             "2 1 0:9 / /no\\040such/lora rw,nosuid shared:300 - fuse.hf-mount hf rw,user_id=0\n"
             "3 1 0:8 / /no\\040such/plain rw - fuse hf-mount rw\n"
             "4 2 0:7 / /no\\040such/lora/scratch rw - tmpfs tmpfs rw\n");
  for (const char* folder : {"/no such/lora", "/no such/lora/runs/first", "/no such/plain/run"})
    EXPECT_EQ(store::mount_lag(folder, dir / "table"), Seconds(60)) << folder;
  for (const char* folder : {"/no such", "/no such/lora-2", "/no such/lora/scratch/run", "s3://runs/first"})
    EXPECT_EQ(store::mount_lag(folder, dir / "table"), Seconds(0)) << folder;
}

}  // namespace
}  // namespace noria
