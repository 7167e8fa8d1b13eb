#include "noria/train/ranks.h"

#include <condition_variable>
#include <functional>
#include <thread>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "noria/base/error.h"

namespace noria::train {

struct Ranks::Group {
  c10::intrusive_ptr<c10d::ProcessGroup> members;
  std::mutex turn{};
  std::string failure{};
  bool left = false;
  std::jthread greeter{};

  template <class Start>
  void run(const at::Tensor& x, const Start& start) {
    if (failure.empty()) {
      try {
        std::vector<at::Tensor> tensors{x};
        start(tensors)->wait();
        return;
      } catch (const std::exception& error) {
        const std::string cause = error.what();
        failure = cause.substr(0, cause.find('\n'));
      }
    }
    throw Error("rank {} of {} has lost another rank, which has died or has been silent for ddp_timeout: {}",
                members->getRank(), members->getSize(), failure);
  }

  // A sum rather than a broadcast, so that it ends only once every rank has answered.
  Order exchange(Order order) {
    const at::Tensor word = at::full({1}, static_cast<int>(order), at::kLong);
    run(word, [&](auto& tensors) { return members->allreduce(tensors); });
    return static_cast<Order>(word.item<int>());
  }

  void greet(const std::stop_token& stop) {
    std::condition_variable_any never;
    std::unique_lock lock(turn);
    while (!never.wait_for(lock, stop, std::chrono::seconds(1), [&] { return left || stop.stop_requested(); })) {
      try {
        exchange(Order::kNone);
      } catch (const Error&) {
        return;  // The next order throws it again.
      }
    }
  }
};

Ranks::Ranks(const std::string& group_name) {
  if (group_name.empty()) return;
  group_ = std::make_unique<Group>(c10d::resolve_process_group(group_name));
  rank_ = group_->members->getRank();
  count_ = group_->members->getSize();
  if (leads()) group_->greeter = std::jthread(std::bind_front(&Group::greet, group_.get()));
}

Ranks::~Ranks() = default;

std::unique_lock<std::mutex> Ranks::lead(Order order) {
  if (!group_ || !leads()) return {};
  std::unique_lock lock(group_->turn);
  if (group_->left) throw Error("the other ranks have left");
  group_->left = order == Order::kLeave;
  group_->exchange(order);
  return lock;
}

Ranks::Order Ranks::follow() {
  if (leads()) throw BadInput("rank 0 gives the orders, and cannot follow them");
  return group_->exchange(Order::kNone);
}

void Ranks::sum(const at::Tensor& x) {
  if (group_) group_->run(x, [&](auto& tensors) { return group_->members->allreduce(tensors); });
}

void Ranks::broadcast(const at::Tensor& x, int from) {
  c10d::BroadcastOptions options;
  options.rootRank = from;
  if (group_) group_->run(x, [&](auto& tensors) { return group_->members->broadcast(tensors, options); });
}

std::vector<std::int64_t> Ranks::from_leader(const std::vector<std::int64_t>& words) {
  const at::Tensor size = at::full({1}, std::ssize(words), at::kLong);
  broadcast(size, 0);
  const at::Tensor all = leads() ? at::tensor(words) : at::empty({size.item<std::int64_t>()}, at::kLong);
  if (all.numel() > 0) broadcast(all, 0);
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

std::vector<std::vector<double>> Ranks::from_each(const std::vector<double>& values) {
  const at::Tensor table = at::zeros({count_, std::ssize(values)}, at::kDouble);
  double* cells = table.data_ptr<double>();
  std::ranges::copy(values, cells + rank_ * values.size());
  sum(table);
  std::vector<std::vector<double>> rows;
  rows.reserve(count_);
  for (int rank = 0; rank < count_; ++rank, cells += values.size()) rows.emplace_back(cells, cells + values.size());
  return rows;
}

void Ranks::send(const at::Tensor& x, int from, int to) {
  if (from == to) return;
  group_->run(x, [&](auto& tensors) {
    return rank_ == from ? group_->members->send(tensors, to, 0) : group_->members->recv(tensors, from, 0);
  });
}

}  // namespace noria::train
