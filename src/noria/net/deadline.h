#pragma once

// Private to net/: Asio is slow to compile.
#include <boost/asio/io_context.hpp>
#include <memory>

#include "noria/net/event_loop.h"

namespace noria::net {

namespace asio = boost::asio;
using boost::system::error_code;
using Executor = asio::io_context::executor_type;

// A timer with at most one pending action. Unlike a cancelled Asio wait, an action that was replaced or cleared, or
// whose deadline was destroyed, never runs. Clearing it and setting it to a later time cost next to nothing.
class Deadline {
 public:
  explicit Deadline(asio::io_context& io);
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;
  ~Deadline();

  // The action may refer to this object's owner, and must not own it.
  void set(Seconds delay, EventLoop::Task action);
  void clear();

  // Runs the task unless the loop ends first.
  static void once(asio::io_context& io, Seconds delay, EventLoop::Task task);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace noria::net
