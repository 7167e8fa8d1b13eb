#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/wait.h"

namespace noria::testing {

// A blocking loopback socket, for playing a peer that our own client and server would never be.
class RawSocket {
 public:
  static RawSocket connect(int port) { return RawSocket(port, ::connect); }
  static RawSocket listen() { return RawSocket(0, ::bind); }
  RawSocket(const RawSocket&) = delete;
  RawSocket& operator=(const RawSocket&) = delete;
  ~RawSocket() { close(fd_); }

  RawSocket accept() const { return RawSocket(::accept(fd_, nullptr, nullptr)); }

  int port() const {
    sockaddr_in address{};
    socklen_t size = sizeof address;
    getsockname(fd_, reinterpret_cast<sockaddr*>(&address), &size);
    return ntohs(address.sin_port);
  }

  void write(std::string_view text) const {
    if (send(fd_, text.data(), text.size(), MSG_NOSIGNAL) != std::ssize(text)) throw std::runtime_error("cannot write");
  }

  // Without a marker, reads until the peer closes.
  std::string read_until(std::string_view marker = {}) const {
    std::string text;
    std::array<char, 4096> piece{};
    while (marker.empty() || text.find(marker) == std::string::npos) {
      const auto bytes = recv(fd_, piece.data(), piece.size(), 0);
      if (bytes < 0) throw std::runtime_error("cannot read");
      if (bytes == 0) break;
      text.append(piece.data(), bytes);
    }
    return text;
  }

 private:
  explicit RawSocket(int fd) : fd_(fd) {
    const timeval limit{.tv_sec = static_cast<time_t>(kPatience.count()), .tv_usec = 0};
    if (setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0) throw std::runtime_error("no socket");
  }

  RawSocket(int port, int (*attach)(int, const sockaddr*, socklen_t)) : RawSocket(socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    if (attach(fd_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
        (port == 0 && ::listen(fd_, 8) != 0)) {
      throw std::runtime_error("cannot open the socket");
    }
  }

  int fd_;
};

}  // namespace noria::testing
