#pragma once

// Private to net/: Asio is slow to compile.
#include <boost/asio/basic_waitable_timer.hpp>
#include <boost/asio/io_context.hpp>
#include <chrono>
#include <mutex>
#include <thread>

#include "noria/net/event_loop.h"

namespace noria::net {

namespace asio = boost::asio;
using boost::system::error_code;
using Executor = asio::io_context::executor_type;

struct LoopState {
  asio::io_context io{1};
  std::recursive_mutex joining;  // Keeps stop() from ending the thread under a waiting run().
  std::thread thread;

  void post(EventLoop::Task task);
};

// A timer with at most one pending action. Unlike a cancelled Asio wait, a replaced or cleared action never runs.
class Deadline {
 public:
  explicit Deadline(asio::io_context& io) : timer_(io) {}

  // The action must keep this object alive.
  void set(Seconds delay, EventLoop::Task action);
  void clear();

 private:
  using Clock = std::chrono::steady_clock;
  asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor> timer_;
  std::size_t generation_ = 0;
};

}  // namespace noria::net
