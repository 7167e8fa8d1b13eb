#include "noria/net/event_loop.h"

#include <spdlog/spdlog.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <future>
#include <utility>

#include "noria/net/loop_state.h"
#include "noria/net/open_files.h"

namespace noria::net {
namespace {

void run_until_stopped(asio::io_context& io) {
  const auto even_when_idle = asio::make_work_guard(io);
  while (!io.stopped()) {
    try {
      io.run();
    } catch (const std::exception& error) {
      spdlog::error("a network callback failed: {}", error.what());
    }
  }
}

}  // namespace

void LoopState::post(EventLoop::Task task) { asio::post(io, std::move(task)); }

EventLoop::EventLoop() : state_(std::make_shared<LoopState>()) {
  raise_open_file_limit();
  state_->thread = std::thread(run_until_stopped, std::ref(state_->io));
}

EventLoop::~EventLoop() { stop(); }

void EventLoop::post(Task task) { state_->post(std::move(task)); }

void EventLoop::after(Seconds delay, Task task) {
  post([this, delay, task = std::move(task)]() mutable { Deadline::once(state_->io, delay, std::move(task)); });
}

void EventLoop::run(const Task& task) {
  if (state_->is_this_thread()) return task();
  const std::lock_guard lock(state_->joining);
  if (!state_->thread.joinable()) return task();
  const auto packaged = std::make_shared<std::packaged_task<void()>>(std::cref(task));
  auto done = packaged->get_future();
  post([packaged] { (*packaged)(); });
  done.get();
}

void EventLoop::stop() {
  const std::lock_guard lock(state_->joining);
  state_->io.stop();
  if (state_->thread.joinable()) state_->thread.join();
}

}  // namespace noria::net
