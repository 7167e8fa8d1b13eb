#pragma once

// Private to net/.
#include <mutex>
#include <thread>

#include "noria/net/link.h"

namespace noria::net {

struct LoopState {
  asio::io_context io{1};
  Poller poller{io};
  std::recursive_mutex joining;  // Keeps stop() from ending the thread under a waiting run().
  std::thread thread;

  void post(EventLoop::Task task);
  bool is_this_thread() { return io.get_executor().running_in_this_thread(); }
};

}  // namespace noria::net
