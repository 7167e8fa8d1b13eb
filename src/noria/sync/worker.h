#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "noria/base/error.h"

namespace noria {

// Runs jobs in order on a thread of its own. Its owner bounds the queue by taking waiting jobs back. The first failure
// stops it, and every later call throws that failure. Destruction waits for the running job and drops the others.
template <class Job>
class Worker {
 public:
  // `activity` completes the sentence "timed out while ...".
  Worker(std::string activity, std::chrono::milliseconds timeout, std::function<void(Job)> run)
      : activity_(std::move(activity)),
        timeout_(timeout),
        run_(std::move(run)),
        thread_([this](const std::stop_token& stop) { work(stop); }) {}

  void push(Job job) {
    const auto lock = lock_healthy();
    waiting_.push_back(std::move(job));
    changed_.notify_all();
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

  void wait_idle() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, timeout_, [&] { return failure_ || (waiting_.empty() && !busy_); })) {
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

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!failure_ && changed_.wait(lock, stop, [&] { return !waiting_.empty(); }) && !stop.stop_requested()) {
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
      changed_.notify_all();
    }
  }

  const std::string activity_;
  const std::chrono::milliseconds timeout_;
  const std::function<void(Job)> run_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Job> waiting_;
  bool busy_ = false;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace noria
