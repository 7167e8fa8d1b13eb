// The real publishers and followers under seeded faults, on simulated time.

#include "noria/sync/adapter_publisher.h"
#include "noria/sync/follower.h"
#include "noria/sync/verify.h"
#include "noria/sync/weight_publisher.h"
#include "schedules.h"

namespace noria::testing {
namespace {

RandomWeights base_model() { return RandomWeights({{"a", Dtype::kBF16, {24, 16}}, {"b", Dtype::kF32, {3}}}, 1); }

Files adapter_of(RandomWeights& weights) { return {{"adapter_config.json", weights[1]}, {"a.bin", weights[0]}}; }

// One run of a trainer and its replicas.
class Simulation {
 public:
  Simulation(unsigned seed, bool full, const std::filesystem::path& base_folder, FaultCounts& counts)
      : full_(full), time_(seed), faults_(seed, counts) {
    options_.run_id = "run";
    options_.scheduler = &time_;
    options_.keep_versions = faults_.below(4);
    options_.anchor_interval = static_cast<Version>(faults_.below(2) * (2 + faults_.below(4)));
    options_.on_published = [this](Version version) { nudge(version); };
    base_folder_ = base_folder;
    if (faults_.below(4) > 0) options_.base_folder = base_folder;
  }

  void run() {
    replicas_.resize(2);
    const auto training = time_.add([this] { return train(); });
    const auto killing = time_.add([this] { return kill(); });
    training->wake();
    killing->wake();
    for (const Seconds end = time_.now() + kTimeWithFaults; time_.now() < end; time_.pass(Seconds(0.5))) revive();

    // The trainer publishes no more, like one that waits for samples, so no later version hides a failure to heal.
    faults_.end();
    training->stop();
    guarded([&] { full_ ? trainer_->weights->flush() : trainer_->adapters->flush(); });
    replicas_.emplace_back();
    revive();
    const auto is_level = [&](const auto& replica) { return replica->follower->status().version == version_; };
    for (const Seconds end = time_.now() + kTimeToConverge;
         time_.now() < end && !(std::ranges::all_of(replicas_, is_level) && store_.delayed.empty());) {
      time_.pass(Seconds(1));
    }
    for (const auto& replica : replicas_) {
      const FollowerStatus status = replica->follower->status();
      EXPECT_EQ(status.version, version_) << status.error;
      EXPECT_TRUE(!full_ || replica->weights == optimizer_);
    }
    if (faults_.left_damage()) return;
    verify(
        std::make_shared<SimulatedBucket>(store_, false), [&](const std::string&) { return base_folder_; },
        [](const Verdict& verdict) { EXPECT_EQ(verdict.problem, "") << "version " << verdict.version; });
  }

 private:
  struct Trainer {
    std::shared_ptr<SimulatedBucket> bucket;
    RandomWeights live;
    std::optional<WeightPublisher> weights{};
    std::optional<AdapterPublisher> adapters{};
    bool started = false;
  };
  struct Replica {
    std::shared_ptr<SimulatedBucket> bucket;
    RandomWeights weights = base_model();
    Version version = 0;
    std::optional<Follower> follower{};
  };

  // A trainer dies of any failure.
  template <class Action>
  void guarded(const Action& action) {
    try {
      if (!trainer_->bucket->killed) action();
    } catch (const Error&) {
      trainer_->bucket->killed = true;
    }
  }

  void publish() {
    ++version_;
    const std::string name =
        full_ ? trainer_->weights->publish(version_) : trainer_->adapters->publish(version_, adapter_of(optimizer_));
    EXPECT_TRUE(published_.try_emplace(name, version_, optimizer_).second);
  }

  Seconds train() {
    if (trainer_->started) {
      guarded([&] {
        if (full_) trainer_->weights->begin_writes();
        optimizer_.perturb(faults_.uniform(0.01, 0.3));
        for (std::size_t i = 0; full_ && i < optimizer_.size(); ++i) {
          trainer_->weights->write(i, 0, bytes_of(optimizer_[i]));
        }
        publish();
        if (faults_.below(3) == 0) checkpoint_ = optimizer_;
      });
    }
    return time_.now() + Seconds(faults_.uniform(0, 3));
  }

  Seconds kill() {
    if (faults_.strikes(kRot, 3)) store_.rot();
    if (faults_.strikes(kTrainerRestart)) trainer_->bucket->killed = true;
    if (faults_.strikes(kReplicaRestart, 2)) replicas_[faults_.below(2)]->bucket->killed = true;
    if (faults_.strikes(kFalseNudge, 2)) nudge(static_cast<Version>(faults_.below(2 * version_ + 2)));
    return time_.now() + Seconds(faults_.uniform(0, 1));
  }

  void nudge(Version version) {
    for (const auto& replica : replicas_) {
      if (!faults_.strikes(kLostNudge, 5)) replica->follower->nudge(version);
    }
  }

  void revive() {
    for (auto& replica : replicas_) {
      if (!replica || replica->bucket->killed) start(replica);
    }
    if (trainer_ && !trainer_->bucket->killed) return;
    // As `noria train --resume` does, it goes back to a checkpoint, skips some versions, and publishes at once.
    const bool resumes = trainer_ != nullptr;
    optimizer_ = checkpoint_;
    trainer_ = std::make_unique<Trainer>(std::make_shared<SimulatedBucket>(store_, false), optimizer_);
    first_weights_.push_back(optimizer_);
    guarded([&] {
      if (full_) trainer_->weights.emplace(trainer_->bucket, trainer_->live.views(), options_);
      if (!full_) trainer_->adapters.emplace(trainer_->bucket, options_);
      version_ += resumes ? static_cast<Version>(faults_.below(3)) : 0;
      if (resumes) publish();
      trainer_->started = true;
    });
  }

  void start(std::unique_ptr<Replica>& slot) {
    slot = std::make_unique<Replica>(std::make_shared<SimulatedBucket>(store_, true));
    Replica& replica = *slot;
    FollowerTarget target;
    target.on_adapter = [&](const AdapterUpdate& update) {
      if (faults_.strikes(kFullDisk)) throw Error("no space left");
      EXPECT_TRUE(update.files == adapter_of(expected(update.name, update.version, replica)));
    };
    target.weights = replica.weights.views();
    target.base_folder = base_folder_;
    target.on_weights = [&](WeightUpdate& update) {
      if (faults_.strikes(kFullDisk)) throw Error("no space left");
      update.patch.commit();
      EXPECT_TRUE(update.version == 0 ? std::ranges::count(first_weights_, replica.weights) > 0
                                      : replica.weights == expected(update.name, update.version, replica));
    };
    replica.follower.emplace(replica.bucket, target, FollowerOptions{.scheduler = &time_});
  }

  RandomWeights& expected(const std::string& name, Version version, Replica& replica) {
    EXPECT_GT(version, std::exchange(replica.version, version));
    EXPECT_TRUE(published_.contains(name) && published_.at(name).first == version) << name;
    return published_.at(name).second;
  }

  const bool full_;
  SimulatedTime time_;
  Faults faults_;
  SimulatedStore store_{time_, faults_};
  WeightPublisherOptions options_;
  std::filesystem::path base_folder_;
  RandomWeights optimizer_ = base_model();
  RandomWeights checkpoint_ = optimizer_;
  Version version_ = 0;
  // What each trainer has started from, which is version 0 if it found the bucket empty.
  std::vector<RandomWeights> first_weights_;
  std::map<std::string, std::pair<Version, RandomWeights>> published_;
  std::vector<std::unique_ptr<Replica>> replicas_;
  std::unique_ptr<Trainer> trainer_;
};

void simulate(bool full) {
  run_schedules(base_model(), kSchedulesPerKind,
                [&](unsigned seed, const std::filesystem::path& base, FaultCounts& counts) {
                  Simulation(seed, full, base, counts).run();
                });
}

TEST(Simulation, AdaptersAreNeverWrongAndAlwaysConverge) { simulate(false); }

TEST(Simulation, FullWeightsAreNeverWrongAndAlwaysConverge) { simulate(true); }

}  // namespace
}  // namespace noria::testing
