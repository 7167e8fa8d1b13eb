#pragma once

#include <functional>
#include <memory>

#include "noria/base/time.h"

namespace noria::net {

struct LoopState;

// One thread that runs the sockets, timers and callbacks of the servers and clients made on it, so that state which
// only callbacks touch needs no lock. Callbacks must not block. Declare the loop before its servers and clients.
class EventLoop {
 public:
  using Task = std::function<void()>;

  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  // Any thread may call these. Tasks run in the order posted, and never after stop().
  void post(Task task);
  void after(Seconds delay, Task task);

  // Runs the task on the loop and waits for it. It runs in place on the loop's own thread, and after stop().
  void run(const Task& task);

  // Ends the thread. An owner calls it before destroying what its tasks refer to. Not for the loop's own thread.
  void stop();

 private:
  friend class Client;
  friend class Server;
  std::shared_ptr<LoopState> state_;
};

}  // namespace noria::net
