#include "noria/base/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "noria/base/cores.h"
#include "noria/base/error.h"

namespace noria {
namespace {

// Loops often follow each other within microseconds, sooner than a sleeping thread wakes. A waiting thread therefore
// offers its core to others for this long before it sleeps.
constexpr std::chrono::microseconds kLinger{60};

template <class Ready>
void linger_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kLinger;
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

thread_local bool inside_loop = false;

struct Loop {
  const std::function<void(std::size_t)>& body;
  std::size_t tasks;
  std::size_t free_seats;
  std::atomic<std::size_t> next{0};
  std::atomic<int> helpers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void drain() {
    inside_loop = true;
    try {
      for (std::size_t task = next++; task < tasks; task = next++) body(task);
    } catch (...) {
      next = tasks;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    inside_loop = false;
  }
};

class Pool {
 public:
  void run(Loop& loop) {
    const std::size_t wanted = loop.free_seats;
    {
      const std::lock_guard lock(mutex_);
      for (; workers_ < wanted; ++workers_) std::thread([this] { help(); }).detach();
      loops_.push_back(&loop);
      ++started_;
    }
    for (std::size_t i = 0; i < wanted; ++i) work_.notify_one();
    loop.drain();
    linger_until([&] { return loop.helpers == 0; });
    std::unique_lock lock(mutex_);
    std::erase(loops_, &loop);
    done_.wait(lock, [&] { return loop.helpers == 0; });
  }

 private:
  Loop* open_loop() const {
    const auto found = std::ranges::find_if(loops_, [](Loop* l) { return l->free_seats > 0 && l->next < l->tasks; });
    return found == loops_.end() ? nullptr : *found;
  }

  [[noreturn]] void help() {
    for (;;) {
      std::unique_lock lock(mutex_);
      Loop* loop = nullptr;
      work_.wait(lock, [&] { return (loop = open_loop()) != nullptr; });
      --loop->free_seats;
      ++loop->helpers;
      const std::size_t seen = started_;
      lock.unlock();
      loop->drain();
      lock.lock();
      --loop->helpers;
      lock.unlock();
      done_.notify_all();
      linger_until([&] { return started_ != seen; });
    }
  }

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  std::vector<Loop*> loops_;
  std::atomic<std::size_t> started_{0};
  std::size_t workers_ = 0;
};

std::atomic<std::size_t>& thread_setting() {
  static std::atomic<std::size_t> count = available_cores();
  return count;
}

}  // namespace

void set_thread_count(std::size_t count) {
  if (count == 0) throw BadInput("the thread count must be at least 1");
  thread_setting() = count;
}

std::size_t thread_count() { return thread_setting(); }

void parallel_for(std::size_t tasks, const std::function<void(std::size_t)>& body) {
  const std::size_t threads = std::min(tasks, thread_count());
  if (threads <= 1 || inside_loop) {
    for (std::size_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  // Never destroyed: other threads may still run loops while the process exits.
  static Pool& pool = *new Pool;
  Loop loop{.body = body, .tasks = tasks, .free_seats = threads - 1};
  pool.run(loop);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace noria
