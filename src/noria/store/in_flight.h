#pragma once

#include <deque>
#include <functional>
#include <future>
#include <stop_token>

namespace noria::store {

// Requests that run side by side, a thread each, and are collected in order. Destruction calls off those that are left.
template <class Result>
class InFlight {
 public:
  explicit InFlight(const std::stop_token& stop) : link_(stop, [this] { stop_.request_stop(); }) {}
  ~InFlight() { clear(); }

  // `request` takes a stop token.
  template <class Request>
  void start(Request request) {
    running_.push_back(std::async(std::launch::async, std::move(request), stop_.get_token()));
  }

  std::size_t size() const { return running_.size(); }

  // Waits for the oldest, and throws what it has thrown.
  Result collect() {
    std::future<Result> oldest = std::move(running_.front());
    running_.pop_front();
    return oldest.get();
  }

  // Calls off what is left, and any later request.
  void clear() {
    stop_.request_stop();
    running_.clear();
  }

 private:
  std::stop_source stop_;
  std::stop_callback<std::function<void()>> link_;
  std::deque<std::future<Result>> running_;
};

}  // namespace noria::store
