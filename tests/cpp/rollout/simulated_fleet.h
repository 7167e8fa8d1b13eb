#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "noria/rollout/attempts.h"
#include "noria/rollout/fleet_load.h"

namespace noria::rollout {

// One replica's hardware and settings. Times are in decode steps of an empty replica.
struct Hardware {
  int slots = 64;            // Requests that run at once. The others queue.
  double step_per_slot = 0;  // What each running request adds to a decode step.
  double cache_tokens = 1e9;
  double prompt_tokens = 50;
  double prefill_per_token = 0;
};

// A replica that batches continuously, as vLLM does: when its cache is full, the youngest request is preempted, and is
// computed again later.
class SimulatedReplica {
 public:
  explicit SimulatedReplica(const Hardware& hardware) : hardware_(hardware) {}

  std::size_t inflight() const { return running_.size() + waiting_.size(); }
  void add(SampleKey key, int tokens) { waiting_.push_back({key, tokens}); }

  void cancel(SampleKey key) {
    std::erase_if(waiting_, [&](const Job& job) { return job.key == key; });
    const auto found = std::ranges::find_if(running_, [&](const auto& entry) { return entry.second.key == key; });
    if (found != running_.end()) stop(found);
  }

  // Appends the requests that finish in this much time.
  void run(double time, std::vector<SampleKey>& finished) {
    while (!waiting_.empty() && std::ssize(running_) < hardware_.slots &&
           cached() + hardware_.prompt_tokens + waiting_.front().done <= hardware_.cache_tokens) {
      Job job = waiting_.front();
      waiting_.pop_front();
      prefill_ += (hardware_.prompt_tokens + job.done) * hardware_.prefill_per_token;
      job.origin = progress_ - job.done;
      origins_ += job.origin;
      running_.emplace(job.origin + job.tokens, job);
    }
    const double stalled = std::min(prefill_, time);
    prefill_ -= stalled;
    progress_ += (time - stalled) / (1 + hardware_.step_per_slot * running_.size());
    while (!running_.empty() && running_.begin()->first <= progress_) finished.push_back(stop(running_.begin()).key);
    while (cached() > hardware_.cache_tokens && running_.size() > 1)
      waiting_.push_front(stop(std::ranges::max_element(running_, {}, [](const auto& job) { return job.second.key; })));
  }

  ReplicaLoad load(std::string url) const {
    return {.url = std::move(url),
            .running = static_cast<double>(running_.size()),
            .waiting = static_cast<double>(waiting_.size()),
            .kv_cache_usage = cached() / hardware_.cache_tokens};
  }

 private:
  struct Job {
    SampleKey key{};
    int tokens = 0;
    double done = 0;
    double origin = 0;  // The replica's progress at which it had no tokens.
  };
  using Running = std::multimap<double, Job>;  // By the progress at which each ends.

  double cached() const { return running_.size() * (hardware_.prompt_tokens + progress_) - origins_; }

  Job stop(Running::iterator entry) {
    Job job = running_.extract(entry).mapped();
    origins_ -= job.origin;
    job.done = progress_ - job.origin;
    return job;
  }

  Hardware hardware_;
  Running running_;
  std::deque<Job> waiting_;
  double progress_ = 0;  // Decode steps so far.
  double origins_ = 0;
  double prefill_ = 0;
};

}  // namespace noria::rollout
