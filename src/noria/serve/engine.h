#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "noria/serve/job.h"
#include "noria/serve/model_runner.h"
#include "noria/serve/options.h"
#include "noria/serve/scheduler.h"

namespace noria::serve {

enum class PauseMode { kAbort, kWait, kKeep };

// The decode loop, on a thread of its own: take commands, plan, run the model, sample. Any thread may call any method,
// and the effect comes between two steps. Callbacks run on the engine's thread.
class Engine {
 public:
  struct Stats : Scheduler::Stats {
    std::int64_t generated_tokens = 0;
    // How long decoding has stood still for changes of the weights.
    double weight_pause_seconds = 0;
    bool paused = false;
  };
  // Consecutive ids of the jobs of one submit().
  struct Ticket {
    SequenceId first = 0, end = 0;
  };

  // The runner must outlive the engine.
  Engine(ModelRunner& runner, const Options& options);
  // Open jobs are dropped without a callback.
  ~Engine();

  // A job's prompt and completion together must not be longer.
  std::int64_t max_model_len() const { return limits_.max_model_len; }
  const Capacity& capacity() const { return limits_; }
  std::int64_t cache_tokens() const { return limits_.blocks * kBlockTokens; }

  // Takes all the jobs, or throws Retryable if too many are open.
  Ticket submit(std::vector<Job> jobs);
  void abort(Ticket ticket);

  // Jobs submitted during a pause wait for resume().
  void pause(PauseMode mode, bool clear_cache, std::function<void()> on_paused);
  void resume(std::function<void()> on_resumed);
  void reset_cache(bool recompute_running, std::function<void()> on_reset);
  // Frees what an adapter that takes no new jobs has cached.
  void forget(std::uint64_t adapter_serial);

  // Runs `change`, which rewrites the model's weights, and waits for it. Running jobs go on under the new version,
  // and nothing cached before is reused.
  void change_weights(Version version, const std::function<void()>& change);
  Version base_version() const { return base_version_; }

  Stats stats() const;

 private:
  // The arguments of ModelRunner::sample().
  struct Draws {
    std::vector<SampleRequest> requests;
    std::vector<std::int64_t> rows;
  };
  struct Open {
    Job job;
    std::int64_t generated = 0;
    std::optional<Progress> unreported{};
    std::vector<Sampled> scored{};
  };
  enum class State { kRunning, kDraining, kPaused };

  void post(std::function<void()> command);
  void run(const std::stop_token& stop);
  void step(Plan& plan);
  Draws draws_of(const Plan& plan) const;
  // With the entry's outputs.
  void take(SequenceId id, std::int64_t scores, std::span<std::optional<Sampled>> results);
  void fail(SequenceId id, std::string error);
  void advance(SequenceId id, Sampled sampled);
  void report(SequenceId id);
  void report_all();
  void finish(SequenceId id, Progress progress);
  void publish_stats();

  Capacity limits_;
  std::int64_t max_open_;
  std::atomic<Version> base_version_ = 0;

  // The engine's thread alone.
  ModelRunner& runner_;
  Scheduler scheduler_;
  std::map<SequenceId, Open> jobs_;
  // The jobs that the last step advanced.
  std::vector<SequenceId> advanced_;
  State state_ = State::kRunning;
  std::vector<std::function<void()>> on_drained_;
  std::int64_t generated_tokens_ = 0;
  double weight_pause_seconds_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<std::function<void()>> commands_;
  SequenceId next_id_ = 0;
  std::atomic<std::int64_t> open_ = 0;
  Stats stats_;

  std::jthread thread_;
};

}  // namespace noria::serve
