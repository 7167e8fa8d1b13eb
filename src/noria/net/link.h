#pragma once

// Private to net/.
#include <array>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "noria/net/deadline.h"

namespace noria::net {

class Link;

// Watches the links of one loop, as an epoll set that Asio waits on.
//
// Asio's own sockets would need a buffer each for a read that is always pending, and would try one more read after
// every message. That costs a proxy a third of its system calls, and most of its cache.
class Poller {
 public:
  explicit Poller(asio::io_context& io);

 private:
  friend class Link;
  void wait();
  void dispatch();

  asio::posix::basic_stream_descriptor<Executor> set_;
  std::vector<Link*> links_by_descriptor_;
  std::array<char, 64 << 10> landing_;
};

// A connected plain socket that is always being read, so that it learns at once that the peer has gone. For the loop's
// thread only. No callback runs inside a method, or after close().
class Link {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void received(std::string_view bytes) = 0;
    // The socket has taken more of what was unsent.
    virtual void sent_more() {}
    // The end of input is asio::error::eof. The owner must close the link.
    virtual void lost(error_code error) = 0;
  };

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { close(); }

  // Takes the descriptor. The owner, which holds this link, is kept alive during its callbacks.
  void open(Poller& poller, int descriptor, std::weak_ptr<Owner> owner);
  void close();
  bool is_open() const { return descriptor_ >= 0; }

  // Keeps a copy of what the socket does not take at once. A broken connection shows in lost(), after any input.
  void write(std::string_view first, std::string_view second = {});
  std::size_t unsent() const { return backlog_.size() - backlog_sent_; }
  void end_output() const;
  // Meanwhile, input waits in the socket.
  void hold_input(bool hold);

 private:
  friend class Poller;
  void handle(std::uint32_t events);
  std::size_t send(std::string_view first, std::string_view second) const;
  void watch();

  Poller* poller_ = nullptr;
  int descriptor_ = -1;
  std::uint32_t watched_ = 0;
  bool input_held_ = false;
  std::weak_ptr<Owner> owner_;
  std::string backlog_;
  std::size_t backlog_sent_ = 0;
};

}  // namespace noria::net
