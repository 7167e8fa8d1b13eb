#include "noria/net/deadline.h"

#include <algorithm>
#include <boost/asio/basic_waitable_timer.hpp>
#include <utility>

#include "noria/net/loop_state.h"

namespace noria::net {
namespace {

// Longer delays would overflow the clock.
constexpr Seconds kLongestDelay{1e9};

}  // namespace

// The timer is left running when the deadline moves later, and looks at the time again when it ends.
struct Deadline::State : std::enable_shared_from_this<State> {
  using Clock = std::chrono::steady_clock;

  explicit State(asio::io_context& io) : timer(io) {}

  void set(Seconds delay, EventLoop::Task task) {
    action = std::move(task);
    due = Clock::now() + std::chrono::ceil<Clock::duration>(std::min(delay, kLongestDelay));
    if (!running || due < timer.expiry()) run();
  }

  void run() {
    running = true;
    timer.expires_at(due);
    timer.async_wait([this, self = shared_from_this(), run_number = ++runs](error_code) {
      if (run_number != runs) return;
      running = false;
      if (action) Clock::now() < due ? run() : std::exchange(action, nullptr)();
    });
  }

  EventLoop::Task action;
  Clock::time_point due;
  bool running = false;
  std::size_t runs = 0;
  asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor> timer;
};

Deadline::Deadline(asio::io_context& io) : state_(std::make_shared<State>(io)) {}

Deadline::~Deadline() {
  clear();
  state_->timer.cancel();
}

void Deadline::set(Seconds delay, EventLoop::Task action) { state_->set(delay, std::move(action)); }

void Deadline::clear() { state_->action = nullptr; }

void Deadline::once(asio::io_context& io, Seconds delay, EventLoop::Task task) {
  std::make_shared<State>(io)->set(delay, std::move(task));
}

}  // namespace noria::net
