#pragma once

#include <condition_variable>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>

#include "noria/base/time.h"

namespace noria {

inline constexpr Seconds kNever{std::numeric_limits<double>::infinity()};

// Runs background work and tells the time. Publishers and followers get both from here and never sleep, so that a
// simulation can run them step by step on one thread.
class Scheduler {
 public:
  // Does some work, and returns the time at which to be called again. It must not throw.
  using Step = std::function<Seconds()>;

  class Task {
   public:
    // Stops it.
    virtual ~Task() = default;
    // Has the step called soon, and once more if it is running. Any thread may call it, even after stop().
    virtual void wake() = 0;
    // Waits for a running step, which is then the last.
    virtual void stop() = 0;
  };

  // The given one, or else one with the real clock and a thread for each task.
  static Scheduler& or_threads(Scheduler* given);

  virtual ~Scheduler() = default;
  virtual Seconds now() const = 0;
  // The first step comes after the first wake().
  virtual std::unique_ptr<Task> add(Step step) = 0;
  // As condition_variable::wait_for.
  virtual bool wait(std::unique_lock<std::mutex>& lock, std::condition_variable& changed, Seconds timeout,
                    const std::function<bool()>& ready) = 0;
};

}  // namespace noria
