#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <numeric>
#include <random>

#include "noria/resume/checkpoint_writer.h"
#include "noria/resume/results.h"
#include "noria/sync/adapter_publisher.h"
#include "support/bucket_fixture.h"
#include "support/wait.h"

namespace noria::resume {
namespace {

using ::testing::ElementsAre;
using testing::Fails;

class Resume : public testing::BucketFixture {
 protected:
  std::shared_ptr<Lease> take(const LeaseRequest& request = {.resume = true}) {
    return std::make_shared<Lease>(bucket, request);
  }

  std::unique_ptr<AdapterPublisher> publisher_of(const std::shared_ptr<Lease>& lease) {
    options.run_id = lease->run_id();
    options.check_ownership = [lease] { lease->check(); };
    return std::make_unique<AdapterPublisher>(bucket, options);
  }

  static ByteSource state_of(std::int64_t step) {
    return [step](const ByteSink& sink) { sink(bytes_of(fmt::format("state {}", step))); };
  }

  void save(CheckpointWriter& writer, std::int64_t step) { writer.save({.step = step}, state_of(step), *mount); }

  std::vector<std::int64_t> saved_steps() {
    std::vector<std::int64_t> steps;
    for (const CheckpointId id : list_checkpoints(*bucket)) steps.push_back(id.step);
    return steps;
  }

  std::string newest_state() {
    return std::string(text_of(read_newest_checkpoint({bucket, mount}).value().state.bytes));
  }
};

TEST(PromptLedger, KeepsExactlyTheUnusedPromptsInAnyOrder) {
  std::mt19937 random(7);
  std::vector<std::int64_t> order(200);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  PromptLedger ledger;
  std::set<std::int64_t> used;
  for (const std::int64_t prompt : order) {
    ledger.consume(prompt);
    used.insert(prompt);
    for (const std::int64_t other : order) {
      ASSERT_NE(used.contains(other), other >= ledger.next || ledger.open.contains(other));
    }
  }
  EXPECT_THAT([&] { ledger.consume(3); }, Fails<Error>("prompt 3", "twice"));
}

TEST_F(Resume, RefusalsLeaveTheRunningTrainerInCharge) {
  const auto first = take({.identity = {{"seed", "1"}}});
  EXPECT_THAT([&] { take({}); }, Fails<BadInput>(first->run_id(), "--resume"));
  const LeaseRequest reseeded{.resume = true, .identity = {{"seed", "2"}}};
  EXPECT_THAT([&] { take(reseeded); }, Fails<BadInput>("another seed: it had 1, and this has 2"));
  const LeaseRequest other{.resume = true, .run_id = "other"};
  EXPECT_THAT([&] { take(other); }, Fails<BadInput>("output_dir holds run other"));
  EXPECT_THAT([&] { Lease(mount, other); }, Fails<BadInput>("is empty"));
  EXPECT_NO_THROW(first->check());
}

TEST_F(Resume, ARunWithoutLeasesIsNeverRestartedFromNothing) {
  const AdapterPublisher foreign(bucket, options);
  EXPECT_THAT([&] { take(); }, Fails<BadInput>("kept no checkpoints"));
}

TEST_F(Resume, ASuccessorFencesOffVersionsAndCheckpoints) {
  bucket->loses_acknowledgements = true;
  const auto first = take({.max_staleness = 4});
  EXPECT_EQ(first->first_version(), 0);
  const auto publisher = publisher_of(first);
  publisher->publish(7, {{"file", "old"}});
  publisher->flush();
  CheckpointWriter writer(first, {});
  save(writer, 5);

  const auto second = take({.resume = true, .max_staleness = 1});
  EXPECT_EQ(second->run_id(), first->run_id());
  // The first trainer may be writing version 12, which must then be too stale to train on.
  EXPECT_GT(second->first_version(), 12 + 1);
  publisher->publish(8, {{"file", "late"}});
  EXPECT_THAT([&] { publisher->flush(); }, Fails<Error>("taken over"));
  EXPECT_THAT([&] { save(writer, 8); }, Fails<Error>("taken over"));
  EXPECT_THAT(versions(ManifestKind::kAdapter), ElementsAre(7));
  EXPECT_EQ(newest_state(), "state 5");
  EXPECT_FALSE(first->discard_run());
  EXPECT_FALSE(second->discard_run());
  // The second may be writing its first version.
  EXPECT_GT(take()->first_version(), second->first_version() + 4);
}

TEST_F(Resume, OfTwoTrainersThatStartTogetherOneWins) {
  bucket->stall = "trainers/";
  std::atomic<int> winners = 0, losers = 0;
  const auto start = [&] {
    try {
      take();
      ++winners;
    } catch (const Error&) {
      ++losers;
    }
  };
  {
    const std::jthread one(start), other(start);
    testing::wait_until([&] { return bucket->stalled == 2; });
    bucket->stall = nullptr;
  }
  EXPECT_EQ(winners, 1);
  EXPECT_EQ(losers, 1);
}

// Each of two machines has a folder of its own, and sees the other's files only once the mount has caught up.
class LaggingMount : public Resume {
 protected:
  LaggingMount() { setenv("NORIA_MOUNT_LAG_S", "30", 1); }     // NOLINT(concurrency-mt-unsafe)
  ~LaggingMount() override { unsetenv("NORIA_MOUNT_LAG_S"); }  // NOLINT(concurrency-mt-unsafe)

  void pass(const char* from, const char* to) {
    using std::filesystem::copy_options;
    std::filesystem::copy(dir / from, dir / to, copy_options::recursive | copy_options::overwrite_existing);
  }

  const LeaseRequest at_once{.resume = true, .pause = [](Seconds) {}};
};

TEST_F(LaggingMount, ASuccessorStartsPastAllThatItsPredecessorWroteBeforeSeeingIt) {
  const auto publisher = publisher_of(take(at_once));
  Version version = 0;
  const auto publish = [&] {
    publisher->publish(++version, {{"file", "old"}});
    publisher->flush();
  };
  publish();
  pass("bucket", "mount");
  const auto meanwhile = [&](Seconds time) {
    EXPECT_EQ(time, Seconds(2 * 30));
    for (int i = 0; i < 5; ++i) publish();
    pass("mount", "bucket");
    EXPECT_THAT(publish, Fails<Error>("taken over"));
    pass("bucket", "mount");
  };
  EXPECT_GT(Lease(mount, {.resume = true, .pause = meanwhile}).first_version(), 6);
}

TEST_F(LaggingMount, OfTwoTrainersThatWriteOneRecordTheOverwrittenOneLeaves) {
  std::optional<Lease> later;
  const auto meanwhile = [&](Seconds) {
    later.emplace(mount, at_once);
    pass("mount", "bucket");
  };
  EXPECT_THAT([&] { take({.pause = meanwhile}); }, Fails<Error>("taken over"));
  EXPECT_NO_THROW(later.value().check());
}

// While it is down its calls wait, as those of a bucket on the network do, until they are stopped or out of patience.
class NetworkBucket final : public Bucket {
 public:
  struct Line {
    std::atomic<bool> is_down = false;
    // So many calls may run out of patience.
    std::atomic<int> timeouts = 0;
    std::atomic<int> waiting = 0;
  };

  NetworkBucket(std::shared_ptr<Bucket> real, Line& line, std::stop_token stop = {})
      : real_(std::move(real)), line_(line), stop_(std::move(stop)) {}

  std::string url() const override { return "net://bucket"; }
  bool put(const std::string& key, const ByteSource& content) override { return reach(false).put(key, content); }
  void get(const std::string& key, const ByteSink& sink) override { reach(true).get(key, sink); }
  std::vector<std::string> list(const std::string& folder) override { return reach(false).list(folder); }
  void remove(const std::string& key) override { reach(false).remove(key); }
  std::shared_ptr<Bucket> stopped_by(const std::stop_token& stop) override {
    return std::make_shared<NetworkBucket>(real_, line_, stop);
  }

 private:
  Bucket& reach(bool may_time_out) {
    const auto times_out = [&] { return may_time_out && line_.timeouts > 0; };
    ++line_.waiting;
    testing::wait_until([&] { return !line_.is_down || stop_.stop_requested() || times_out(); });
    --line_.waiting;
    if (stop_.stop_requested()) throw Error("stopped trying");
    if (!line_.is_down) return *real_;
    --line_.timeouts;
    throw Retryable("gave up");
  }

  std::shared_ptr<Bucket> real_;
  Line& line_;
  std::stop_token stop_;
};

class Outage : public Resume {
 protected:
  // The bucket goes down during an upload, and the last checkpoint reaches the fallback while that still waits.
  std::future<void> save_during_an_outage() {
    bucket->stall = "checkpoints/";
    writer.start({.step = 1}, state_of(1));
    testing::wait_until([&] { return bucket->stalled == 1; });
    line.is_down = true;
    bucket->stall = nullptr;
    auto saving = std::async(std::launch::async, [&] { save(writer, 2); });
    testing::wait_until([&] { return !list_checkpoints(*mount).empty() && line.waiting == 2; });
    return saving;
  }

  NetworkBucket::Line line;
  std::shared_ptr<Lease> lease = std::make_shared<Lease>(std::make_shared<NetworkBucket>(bucket, line), LeaseRequest{});
  CheckpointWriter writer{lease, {.suspicious_silence = Seconds(0.01)}};
};

TEST_F(Outage, ADeadBucketIsWaitedForOnceAndCostsNoCheckpoint) {
  std::future<void> saving = save_during_an_outage();
  line.timeouts = 1;
  EXPECT_THAT([&] { saving.get(); }, Fails<Error>(mount->url(), "gave up"));
  EXPECT_EQ(newest_state(), "state 2");
  testing::wait_until([&] { return line.waiting == 0; });
  EXPECT_THAT([&] { lease->discard_run(); }, Fails<Error>("stopped trying"));
}

TEST_F(Outage, ABucketThatReturnsInTimeStillGetsTheCheckpoint) {
  std::future<void> saving = save_during_an_outage();
  line.is_down = false;
  saving.get();
  EXPECT_THAT(saved_steps(), ElementsAre(1, 2));
}

TEST_F(Resume, ADiscardedRunLeavesOnlyOtherPeoplesFiles) {
  const auto lease = take();
  publisher_of(lease);
  write_file(dir / "bucket/objects/notes.txt", "mine");
  EXPECT_TRUE(lease->discard_run());
  EXPECT_THAT(bucket->list("objects"), ElementsAre("objects/notes.txt"));
  EXPECT_EQ(take({})->first_version(), 0);
}

TEST_F(Resume, ACheckpointComesBackWhole) {
  write_file(dir / "metrics.jsonl", "{}\n");
  CheckpointWriter writer(take(), {.logs = {dir / "metrics.jsonl", dir / "absent.jsonl"}});
  const Progress progress{.step = 3, .version = 2, .elapsed_s = 1.5, .prompts = {9, {4, 7}}};
  writer.save(progress, state_of(3), *mount);
  const Snapshot found = read_newest_checkpoint({bucket}).value();
  EXPECT_EQ(found.progress, progress);
  EXPECT_EQ(found.logs.size(), 1);
  EXPECT_EQ(found.logs.at("metrics.jsonl").bytes, "{}\n");
  EXPECT_FALSE(read_newest_checkpoint({mount}));
}

TEST_F(Resume, ASlowBucketHoldsNobodyUpAndGetsTheNewestCheckpoint) {
  CheckpointWriter writer(take(), {.save_total_limit = 0});
  bucket->stall = "state";
  for (std::int64_t step = 1; step <= 4; ++step) {
    writer.start({.step = step}, state_of(step));
    writer.wait_for_copy();
    testing::wait_until([&] { return bucket->stalled == 1; });
  }
  EXPECT_THAT(saved_steps(), ElementsAre());
  bucket->stall = nullptr;
  testing::wait_until([&] { return writer.saved_step() == 4; });
  EXPECT_THAT(saved_steps(), ElementsAre(1, 4));
}

TEST_F(Resume, PruningFollowsTheSurvivingHistory) {
  CheckpointWriter first(take(), {});
  for (const std::int64_t step : {10, 20, 30}) save(first, step);
  EXPECT_THAT(saved_steps(), ElementsAre(20, 30));
  write_file(dir / "bucket/checkpoints" / CheckpointId{1, 40, 4}.name() / kStateFile, "unfinished");
  write_file(dir / "bucket/checkpoints/notes.txt", "mine");

  CheckpointWriter second(take(), {});
  save(second, 25);
  EXPECT_THAT(saved_steps(), ElementsAre(30, 25));
  EXPECT_EQ(newest_state(), "state 25");
  // A record, the progress and the state for each of the two, and the notes.
  EXPECT_EQ(bucket->list("checkpoints").size(), 7);
}

TEST_F(Resume, ADamagedCheckpointGivesWayToTheOneBeforeButNeverToAFreshStart) {
  CheckpointWriter writer(take(), {});
  save(writer, 1);
  save(writer, 2);
  const std::vector<CheckpointId> ids = list_checkpoints(*bucket);
  write_file(dir / "bucket/checkpoints" / ids[1].name() / kStateFile, "state 9");
  EXPECT_EQ(newest_state(), "state 1");
  std::filesystem::remove(dir / "bucket/checkpoints" / ids[0].name() / kStateFile);
  EXPECT_THAT([&] { newest_state(); }, Fails<Corrupt>("no checkpoint can be read"));
}

TEST_F(Resume, AFullBucketCostsNoCheckpoint) {
  CheckpointWriter writer(take(), {});
  save(writer, 1);
  bucket->full = true;
  writer.start({.step = 2}, state_of(2));
  EXPECT_THAT([&] { save(writer, 3); }, Fails<Error>(mount->url(), "no space left"));
  EXPECT_EQ(newest_state(), "state 3");
  bucket->full = false;
  save(writer, 3);
  EXPECT_THAT(saved_steps(), ElementsAre(1, 3));
}

TEST_F(Resume, TheLastCheckpointThatRewardsVouchForAndTheNextOutliveADivergenceAndItsResumes) {
  const auto save_steps = [&](CheckpointWriter& writer, std::int64_t first, std::int64_t last, std::int64_t diverged) {
    for (std::int64_t step = first; step <= last; step += 10) {
      writer.save({.step = step, .sound_step = std::min(step - 3, diverged)}, state_of(step), *mount);
    }
  };
  CheckpointWriter first(take(), {});
  save_steps(first, 10, 40, 37);
  EXPECT_THAT(saved_steps(), ElementsAre(30, 40));
  save_steps(first, 50, 80, 39);
  EXPECT_THAT(saved_steps(), ElementsAre(30, 40, 70, 80));

  const Snapshot resumed = read_newest_checkpoint({bucket}).value();
  CheckpointWriter second(take(), {}, &resumed);
  save_steps(second, 90, 120, 39);
  EXPECT_THAT(saved_steps(), ElementsAre(30, 40, 80, 110, 120));
  EXPECT_EQ(text_of(read_newest_checkpoint({bucket}, true, 40).value().state.bytes), "state 40");
  save_steps(second, 130, 140, 1000);
  EXPECT_THAT(saved_steps(), ElementsAre(80, 130, 140));
}

TEST_F(Resume, ABestResultReplacesOnlyThoseOfItsEvaluationAndKeepsItsCheckpoint) {
  CheckpointWriter writer(take(), {.save_total_limit = 1});
  const auto store = [&](const Result& result) {
    write_file(dir / "weights/file", result.name());
    write_result(*bucket, result, dir / "weights");
    save(writer, result.step);
  };
  store({"best", 1, 1, 1, 0.9, "easy"});
  store({"best", 1, 2, 2, 0.1, "hard"});
  store({"final", 1, 3, 3});
  store({"best", 1, 4, 4, 0.2, "hard"});
  save(writer, 5);
  EXPECT_THAT(saved_steps(), ElementsAre(1, 4, 5));
  const std::vector<Result> results = list_results(*bucket);
  ASSERT_EQ(results.size(), 3);
  EXPECT_EQ(bucket->list("results").size(), 6);
  read_result(*bucket, results[1], dir / "read");
  EXPECT_EQ(read_file(dir / "read/file"), "000001-0000000003-final");
}

TEST_F(Resume, ACheckpointStoresOnlyTheEndOfALongLogAndSurvivesDamageToTheRest) {
  const auto stored_bytes = [&](const char* folder) {
    std::size_t bytes = 0;
    for (const std::string& key : bucket->list(folder)) bytes += std::filesystem::file_size(dir / "bucket" / key);
    return bytes;
  };
  const CheckpointOptions logged{.save_total_limit = 1, .logs = {dir / "log"}};
  std::string log;
  for (std::int64_t trainer = 0; trainer < 2; ++trainer) {
    CheckpointWriter writer(take(), logged);
    for (std::int64_t step = 1; step <= 3; ++step) {
      const std::string more(kLogSegmentBytes * 3 / 4, static_cast<char>('a' + 3 * trainer + step));
      std::ofstream(dir / "log", std::ios::app) << more;
      log += more;
      save(writer, step);
      EXPECT_LT(stored_bytes("checkpoints"), kLogSegmentBytes);
      EXPECT_LT(stored_bytes("log-segments"), log.size() + 1000);
    }
  }
  const Snapshot newest = read_newest_checkpoint({bucket}).value();
  std::string read;
  const auto read_log = [&] { newest.read_log("log", [&](Bytes piece) { read += text_of(piece); }); };
  read_log();
  EXPECT_TRUE(read == log);

  read.clear();
  write_file(dir / "bucket" / bucket->list("log-segments").front(), "cut");
  EXPECT_THAT(read_log, Fails<Corrupt>("cut short"));
  EXPECT_TRUE(!read.empty() && log.ends_with(read));
}

TEST_F(Resume, AStateTooLargeForMemoryIsSavedWithNoScratchFolder) {
  const std::string piece(1 << 20, 'x');
  const ByteSource large = [&](const ByteSink& sink) {
    for (int i = 0; i < 257; ++i) sink(bytes_of(piece));
  };
  const char* const usual = std::getenv("TMPDIR");  // NOLINT(concurrency-mt-unsafe)
  const std::string restored = usual != nullptr ? usual : "/tmp";
  setenv("TMPDIR", "/proc", 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_THROW(spool(large), NoScratchSpace);
  {
    CheckpointWriter writer(take(), {});
    writer.start({.step = 1}, large);
    writer.wait_for_copy();
    EXPECT_EQ(writer.saved_step(), 1);
  }
  setenv("TMPDIR", restored.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_EQ(read_newest_checkpoint({bucket}).value().state.bytes.size(), 257 << 20);
}

}  // namespace
}  // namespace noria::resume
