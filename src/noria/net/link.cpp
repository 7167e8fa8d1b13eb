#include "noria/net/link.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <utility>

namespace noria::net {
namespace {

constexpr int kEventsInRound = 64;
// Then timers and posted tasks have their turn.
constexpr int kMaxRounds = 8;

}  // namespace

Poller::Poller(asio::io_context& io) : set_(io, epoll_create1(EPOLL_CLOEXEC)) { wait(); }

void Poller::wait() {
  set_.async_wait(asio::posix::descriptor_base::wait_read, [this](error_code error) {
    if (error) return;
    wait();  // First, because a callback may throw.
    dispatch();
  });
}

void Poller::dispatch() {
  std::array<epoll_event, kEventsInRound> events;
  for (int round = 0; round < kMaxRounds; ++round) {
    const int count = epoll_wait(set_.native_handle(), events.data(), kEventsInRound, 0);
    if (count <= 0) return;
    for (const epoll_event& event : std::span(events).first(count)) {
      // An earlier callback may have closed it. If another link has its number by now, that one reads nothing.
      if (Link* link = links_by_descriptor_[event.data.fd]) link->handle(event.events);
    }
  }
}

void Link::open(Poller& poller, int descriptor, std::weak_ptr<Owner> owner) {
  poller_ = &poller;
  descriptor_ = descriptor;
  owner_ = std::move(owner);
  std::vector<Link*>& links = poller.links_by_descriptor_;
  links.resize(std::max(links.size(), static_cast<std::size_t>(descriptor) + 1));
  links[descriptor] = this;
  epoll_event event{.events = watched_ = EPOLLIN, .data = {.fd = descriptor}};
  // If the kernel has no room for it, the peer sees a hang-up and the owner's deadline does the rest.
  if (epoll_ctl(poller.set_.native_handle(), EPOLL_CTL_ADD, descriptor, &event) != 0) shutdown(descriptor, SHUT_RDWR);
}

void Link::close() {
  if (!is_open()) return;
  poller_->links_by_descriptor_[descriptor_] = nullptr;
  // Closing is not enough while a forked child holds the socket too.
  epoll_ctl(poller_->set_.native_handle(), EPOLL_CTL_DEL, descriptor_, nullptr);
  ::close(std::exchange(descriptor_, -1));
}

void Link::handle(std::uint32_t events) {
  const std::shared_ptr<Owner> owner = owner_.lock();
  if ((events & EPOLLOUT) != 0 && unsent() > 0) {
    const std::size_t sent = send(std::string_view(backlog_).substr(backlog_sent_), {});
    backlog_sent_ += sent;
    if (backlog_sent_ >= unsent()) backlog_.substr(std::exchange(backlog_sent_, 0)).swap(backlog_);
    watch();
    if (sent > 0) owner->sent_more();
  }
  if (events == EPOLLOUT || !is_open()) return;
  auto& landing = poller_->landing_;
  const ssize_t bytes = recv(descriptor_, landing.data(), landing.size(), MSG_DONTWAIT);
  if (bytes > 0) return owner->received({landing.data(), static_cast<std::size_t>(bytes)});
  if (bytes == 0) return owner->lost(asio::error::eof);
  if (errno != EAGAIN && errno != EINTR) owner->lost({errno, boost::system::system_category()});
}

std::size_t Link::send(std::string_view first, std::string_view second) const {
  std::array<iovec, 2> parts{{{const_cast<char*>(first.data()), first.size()},  //
                              {const_cast<char*>(second.data()), second.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return std::max<ssize_t>(sendmsg(descriptor_, &message, MSG_DONTWAIT | MSG_NOSIGNAL), 0);
}

void Link::write(std::string_view first, std::string_view second) {
  if (!is_open()) return;
  const std::size_t sent = unsent() == 0 ? send(first, second) : 0;
  if (sent == first.size() + second.size()) return;
  const std::size_t of_first = std::min(sent, first.size());
  backlog_.append(first.substr(of_first)).append(second.substr(sent - of_first));
  watch();
}

void Link::end_output() const { shutdown(descriptor_, SHUT_WR); }

void Link::hold_input(bool hold) {
  if (std::exchange(input_held_, hold) != hold) watch();
}

void Link::watch() {
  const std::uint32_t wanted = (input_held_ ? 0U : EPOLLIN) | (unsent() > 0 ? EPOLLOUT : 0U);
  if (!is_open() || std::exchange(watched_, wanted) == wanted) return;
  epoll_event event{.events = wanted, .data = {.fd = descriptor_}};
  epoll_ctl(poller_->set_.native_handle(), EPOLL_CTL_MOD, descriptor_, &event);
}

}  // namespace noria::net
