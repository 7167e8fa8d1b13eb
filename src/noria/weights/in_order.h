#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "noria/base/parallel.h"

namespace noria {

// Calls produce(i) in parallel and consume(i, result) in order, one at a time but on any of the threads. A thread waits
// only if it is so far ahead that the results in memory would pass their bound.
template <class Produce, class Consume>
void produce_in_order(std::size_t count, std::size_t results_per_thread, const Produce& produce,
                      const Consume& consume) {
  const std::size_t window = results_per_thread * thread_count();
  std::mutex mutex;
  std::condition_variable advanced;
  std::map<std::size_t, decltype(produce(count))> ready;
  std::size_t next = 0;
  bool failed = false;
  parallel_for(count, [&](std::size_t i) {
    std::unique_lock lock(mutex);
    advanced.wait(lock, [&] { return failed || i < next + window; });
    if (failed) return;
    try {
      lock.unlock();
      auto result = produce(i);
      lock.lock();
      ready.emplace(i, std::move(result));
      for (; ready.contains(next); ++next) consume(next, ready.extract(next).mapped());
    } catch (...) {
      if (!lock) lock.lock();
      failed = true;
      advanced.notify_all();
      throw;
    }
    advanced.notify_all();
  });
}

}  // namespace noria
