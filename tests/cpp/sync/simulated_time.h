#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "noria/sync/scheduler.h"

namespace noria::testing {

// Runs tasks on the caller's thread in a seeded order, and jumps to the next one that is due. A task that lets time
// pass, as a request to a simulated bucket does, has the others run meanwhile.
class SimulatedTime final : public Scheduler {
 public:
  explicit SimulatedTime(unsigned seed) : random_(seed) {}

  Seconds now() const override { return now_; }

  std::unique_ptr<Task> add(Step step) override {
    auto task = std::make_unique<Entry>(*this, std::move(step));
    tasks_.push_back(task.get());
    return task;
  }

  bool wait(std::unique_lock<std::mutex>& lock, std::condition_variable&, Seconds timeout,
            const std::function<bool()>& ready) override {
    const Seconds deadline = now_ + timeout;
    for (bool ran = true; ran && !ready();) {
      lock.unlock();
      ran = run_one(deadline);
      lock.lock();
    }
    return ready();
  }

  void pass(Seconds time) {
    const Seconds end = now_ + time;
    while (now_ <= end && run_one(end)) {
    }
    now_ = std::max(now_, end);
  }

 private:
  // It must not be destroyed by a task that runs inside it.
  struct Entry final : Task {
    Entry(SimulatedTime& time, Step step) : time(time), step(std::move(step)) {}
    ~Entry() override { stop(); }
    void wake() override { due = time.now_; }
    void stop() override { std::erase(time.tasks_, this); }

    SimulatedTime& time;
    Step step;
    Seconds due = kNever;
    bool running = false;
  };

  bool run_one(Seconds latest) {
    Entry* next = nullptr;
    unsigned ties = 0;
    for (Entry* task : tasks_) {
      const Seconds due = std::max(task->due, now_);
      if (task->running || due > latest) continue;
      if (due < latest) ties = 0;
      latest = due;
      if (random_() % ++ties == 0) next = task;
    }
    if (next == nullptr) return false;
    now_ = latest;
    next->due = kNever;
    next->running = true;
    const Seconds wanted = next->step();
    next->running = false;
    next->due = std::min(next->due, wanted);
    return true;
  }

  std::minstd_rand random_;
  Seconds now_{1000};
  std::vector<Entry*> tasks_;
};

}  // namespace noria::testing
