// Real ranks, serving workers and a whole replica of a sharded run, under seeded faults and on simulated time.

#include "noria/sync/follower.h"
#include "noria/sync/verify.h"
#include "schedules.h"
#include "sharded_model.h"

namespace noria::testing {
namespace {

class ShardedSimulation {
 public:
  static RandomWeights base_model() {
    const ShardedModel shape(2, 2);
    return RandomWeights({shape.specs[0], shape.specs[2]}, 1);
  }

  ShardedSimulation(unsigned seed, const std::filesystem::path& base_folder, FaultCounts& counts)
      : time_(seed), faults_(seed, counts), base_folder_(base_folder) {
    options_.run_id = "run";
    options_.scheduler = &time_;
    options_.timeout = std::chrono::seconds(40);
    options_.keep_versions = faults_.below(4);
    options_.anchor_interval = static_cast<Version>(faults_.below(2) * (2 + faults_.below(4)));
    options_.on_published = [this](Version version) {
      if (whole_ && !faults_.strikes(kLostNudge, 5)) whole_->follower->nudge(version);
    };
    if (faults_.below(4) > 0) options_.base_folder = base_folder;
  }

  void run() {
    const auto killing = time_.add([this] { return kill(); });
    const auto serving = time_.add([this] { return serve(); });
    killing->wake();
    serving->wake();
    for (const Seconds end = time_.now() + kTimeWithFaults; time_.now() < end;) {
      revive();
      train();
      time_.pass(Seconds(faults_.uniform(0, 4)));
    }
    faults_.end();
    guarded([&] { trainer_->flush(); });
    // No rank can mend another's part, so what has rotted since it was read back waits for the next anchor.
    if (faults_.has_struck(kRot) || faults_.has_struck(kRepeatedWrite)) is_dead_ = true;
    for (revive(); !converges();) {
      ASSERT_TRUE(is_dead_) << "short of version " << version_ << ": " << whole_->follower->status().error << "; "
                            << workers_error_;
      revive();
    }
    if (faults_.left_damage()) return;
    verify(std::make_shared<SimulatedBucket>(store_, false), local_base(base_folder_),
           [&](const Verdict& verdict) { EXPECT_EQ(verdict.problem, "") << verdict.version << " of" << lineage(); });
  }

 private:
  std::string lineage() const {
    std::string text;
    for (const auto& [key, object] : store_.objects) {
      if (!key.starts_with(kManifestFolder)) continue;
      const Manifest manifest = Manifest::parse(object.content, key);
      text += fmt::format("\n{}: {} on {}", key, manifest.id.name, manifest.parent ? manifest.parent->name : "nothing");
    }
    return text;
  }

  struct Worker {
    std::shared_ptr<SimulatedBucket> bucket;
    LocalPart part;
    std::optional<ShardFollower> follower{};
    Version version = -1;
  };
  struct Whole {
    std::shared_ptr<SimulatedBucket> bucket;
    RandomWeights weights = base_model();
    std::optional<Follower> follower{};
  };

  // One rank's failure ends the job.
  template <class Action>
  void guarded(const Action& action) {
    try {
      if (!is_dead_) action();
    } catch (const Error&) {
      is_dead_ = true;
    }
  }

  // It may die between any two ranks.
  void publish() {
    ++version_;
    for (std::size_t rank = 0; rank < trainer_->ranks.size(); ++rank) {
      published_.try_emplace(trainer_->publish_on(rank, optimizer_, version_), optimizer_);
      time_.pass(Seconds(faults_.uniform(0, 0.2)));
      if (faults_.strikes(kTrainerRestart, 0.3)) throw Error("killed");
    }
  }

  void train() {
    guarded([&] {
      optimizer_.perturb(faults_.uniform(0.01, 0.3));
      publish();
      if (faults_.below(3) == 0) checkpoint_ = optimizer_;
    });
  }

  Seconds kill() {
    if (faults_.strikes(kRot, 3)) store_.rot();
    if (faults_.strikes(kTrainerRestart, 0.5) && !ranks_.empty()) ranks_[faults_.below(ranks_.size())]->killed = true;
    if (faults_.strikes(kReplicaRestart) && whole_) whole_->bucket->killed = true;
    if (faults_.strikes(kReplicaRestart) && workers_[1]) workers_[faults_.below(2)]->bucket->killed = true;
    if (faults_.strikes(kFalseNudge, 2) && whole_) {
      whole_->follower->nudge(static_cast<Version>(faults_.below(2 * version_ + 2)));
    }
    return time_.now() + Seconds(faults_.uniform(0, 1));
  }

  // It resumes from a checkpoint, often with another number of ranks.
  void revive() {
    if (!whole_ || whole_->bucket->killed) start_whole();
    if (!is_dead_) return;
    for (const auto& rank : ranks_) rank->killed = true;
    const bool resumes = !ranks_.empty();
    trainer_.reset();
    is_dead_ = false;
    optimizer_ = checkpoint_;
    first_weights_.push_back(optimizer_);
    ranks_.resize(2 + faults_.below(2));
    for (auto& rank : ranks_) rank = std::make_shared<SimulatedBucket>(store_, false);
    guarded([&] {
      trainer_.emplace(optimizer_, shape_.training_split(std::ssize(ranks_)), shape_.cuts,
                       std::vector<std::shared_ptr<Bucket>>(ranks_.begin(), ranks_.end()), options_);
      version_ += resumes ? static_cast<Version>(faults_.below(3)) : 0;
      if (resumes) publish();
    });
  }

  void start_whole() {
    whole_ = std::make_unique<Whole>(std::make_shared<SimulatedBucket>(store_, true));
    FollowerTarget target;
    target.weights = whole_->weights.views();
    target.base_folder = base_folder_;
    target.on_weights = [this, &weights = whole_->weights](WeightUpdate& update) {
      update.patch.commit();
      expect_published(update.name, update.version, [&](RandomWeights& model) { return weights == model; });
    };
    whole_->follower.emplace(whole_->bucket, target, FollowerOptions{.scheduler = &time_});
  }

  Seconds serve() {
    for (std::uint32_t i = 0; i < workers_.size(); ++i) {
      if (workers_[i] && !workers_[i]->bucket->killed) continue;
      RandomWeights base = base_model();
      workers_[i] = std::make_unique<Worker>(std::make_shared<SimulatedBucket>(store_, true),
                                             LocalPart(base, shape_.serving_part(2, i)));
      workers_[i]
          ->follower.emplace(workers_[i]->bucket, base_folder_)
          .hold(workers_[i]->part.views(), workers_[i]->part.boxes);
    }
    try {
      const Version target = workers_[0]->follower->newest().value_or(-1);
      if (target > std::min(workers_[0]->version, workers_[1]->version)) advance_workers(target);
    } catch (const Error& error) {
      workers_error_ = error.what();
    }
    return time_.now() + Seconds(faults_.uniform(1, 4));
  }

  void advance_workers(Version target) {
    for (const auto& worker : workers_) {
      const std::vector<std::string> before = worker->part.values;
      worker->follower->stage(target);
      EXPECT_TRUE(worker->part.values == before);
    }
    for (const auto& worker : workers_) {
      const VersionId& id = worker->follower->commit().id;
      worker->version = id.version;
      expect_published(id.name, id.version, [&](RandomWeights& model) { return worker->part.matches(model); });
    }
  }

  template <class Matches>
  void expect_published(const std::string& name, Version version, const Matches& matches) {
    EXPECT_TRUE(version == 0 ? std::ranges::any_of(first_weights_, matches)
                             : published_.contains(name) && matches(published_.at(name)))
        << name;
  }

  // False too if the trainer has died of an earlier fault.
  bool converges() {
    guarded([&] { trainer_->flush(); });
    // A rank that is killed with nothing left to upload throws nothing.
    is_dead_ = is_dead_ || std::ranges::any_of(ranks_, [](const auto& rank) { return rank->killed; });
    const auto is_level = [&] {
      return whole_->follower->status().version == version_ && whole_->weights == optimizer_ &&
             std::ranges::all_of(workers_, [&](const auto& worker) {
               return worker && worker->version == version_ && worker->part.matches(optimizer_);
             });
    };
    for (const Seconds end = time_.now() + kTimeToConverge;
         !is_dead_ && time_.now() < end && !(is_level() && store_.delayed.empty());) {
      time_.pass(Seconds(1));
    }
    return !is_dead_ && is_level();
  }

  SimulatedTime time_;
  Faults faults_;
  SimulatedStore store_{time_, faults_};
  const std::filesystem::path base_folder_;
  WeightPublisherOptions options_;
  const ShardedModel shape_{2, 2};
  RandomWeights optimizer_ = base_model();
  RandomWeights checkpoint_ = optimizer_;
  Version version_ = 0;
  // What each trainer has started from, which is version 0 if it found the bucket empty.
  std::vector<RandomWeights> first_weights_;
  std::map<std::string, RandomWeights> published_;
  std::array<std::unique_ptr<Worker>, 2> workers_;
  std::string workers_error_;
  std::unique_ptr<Whole> whole_;
  std::vector<std::shared_ptr<SimulatedBucket>> ranks_;
  std::optional<ShardedTrainer> trainer_;
  bool is_dead_ = true;
};

TEST(Simulation, ShardedVersionsAreNeverWrongAndAlwaysConverge) {
  run_schedules(ShardedSimulation::base_model(), kSchedulesPerKind / 2,
                [](unsigned seed, const std::filesystem::path& base, FaultCounts& counts) {
                  ShardedSimulation(seed, base, counts).run();
                });
}

}  // namespace
}  // namespace noria::testing
