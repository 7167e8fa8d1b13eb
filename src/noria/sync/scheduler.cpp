#include "noria/sync/scheduler.h"

#include <algorithm>
#include <thread>

namespace noria {
namespace {

// A longer one could overflow the clock's count.
constexpr Seconds kLongestWait = std::chrono::years(1);

class ThreadTask final : public Scheduler::Task {
 public:
  explicit ThreadTask(Scheduler::Step step) : step_(std::move(step)), thread_([this] { run(); }) {}
  ~ThreadTask() override { stop(); }

  void wake() override { raise(woken_); }

  void stop() override {
    raise(stopped_);
    if (thread_.joinable()) thread_.join();
  }

 private:
  void raise(bool& flag) {
    const std::lock_guard lock(mutex_);
    flag = true;
    changed_.notify_all();
  }

  void run() {
    for (Seconds due = kNever;; due = step_()) {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, std::clamp(due - monotonic_now(), Seconds(0), kLongestWait),
                        [&] { return woken_ || stopped_; });
      if (stopped_) return;
      woken_ = false;
    }
  }

  const Scheduler::Step step_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool woken_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

class Threads final : public Scheduler {
 public:
  Seconds now() const override { return monotonic_now(); }
  std::unique_ptr<Task> add(Step step) override { return std::make_unique<ThreadTask>(std::move(step)); }
  bool wait(std::unique_lock<std::mutex>& lock, std::condition_variable& changed, Seconds timeout,
            const std::function<bool()>& ready) override {
    return changed.wait_for(lock, std::min(timeout, kLongestWait), ready);
  }
};

}  // namespace

Scheduler& Scheduler::or_threads(Scheduler* given) {
  // Never destroyed: a task may still run while the process exits.
  static Threads& threads = *new Threads;
  return given != nullptr ? *given : threads;
}

}  // namespace noria
