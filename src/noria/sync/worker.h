#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "noria/base/error.h"
#include "noria/sync/scheduler.h"

namespace noria {

// Runs jobs in order in the background. Its owner bounds the queue by taking waiting jobs back. The first failure
// stops it, and every later call throws that failure. Destruction waits for the running job and drops the others.
template <class Job>
class Worker {
 public:
  // `activity` completes the sentence "timed out while ...".
  Worker(std::string activity, std::chrono::milliseconds timeout, std::function<void(Job)> run,
         Scheduler* scheduler = nullptr)
      : activity_(std::move(activity)),
        timeout_(timeout),
        run_(std::move(run)),
        scheduler_(Scheduler::or_threads(scheduler)),
        task_(scheduler_.add([this] { return run_next(); })) {}

  void push(Job job) {
    const auto lock = lock_healthy();
    waiting_.push_back(std::move(job));
    task_->wake();
  }

  // Removes the newest job, if it has not started and `wanted` accepts it.
  template <class Predicate>
  std::optional<Job> take_back(const Predicate& wanted) {
    const auto lock = lock_healthy();
    if (waiting_.empty() || !wanted(waiting_.back())) return std::nullopt;
    std::optional<Job> job = std::move(waiting_.back());
    waiting_.pop_back();
    return job;
  }

  void wait_idle() { wait_for_fewer_than(1); }

  // Counts the running job too.
  void wait_for_fewer_than(std::size_t jobs) {
    std::unique_lock lock(mutex_);
    if (!scheduler_.wait(lock, changed_, timeout_,
                         [&] { return failure_ || waiting_.size() + (busy_ ? 1 : 0) < jobs; })) {
      throw Error("timed out after {} s while {}", std::chrono::duration<double>(timeout_).count(), activity_);
    }
    if (failure_) std::rethrow_exception(failure_);
  }

  void check_healthy() { lock_healthy(); }

 private:
  std::unique_lock<std::mutex> lock_healthy() {
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    return lock;
  }

  Seconds run_next() {
    std::unique_lock lock(mutex_);
    if (!failure_ && !waiting_.empty()) {
      Job job = std::move(waiting_.front());
      waiting_.pop_front();
      busy_ = true;
      lock.unlock();
      std::exception_ptr failure;
      try {
        run_(std::move(job));
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      busy_ = false;
      failure_ = failure;
    }
    changed_.notify_all();
    return failure_ || waiting_.empty() ? kNever : scheduler_.now();
  }

  const std::string activity_;
  const std::chrono::milliseconds timeout_;
  const std::function<void(Job)> run_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> waiting_;
  bool busy_ = false;
  std::exception_ptr failure_;
  Scheduler& scheduler_;
  std::unique_ptr<Scheduler::Task> task_;
};

}  // namespace noria
