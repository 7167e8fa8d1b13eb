#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace noria::train {

// The processes of one trainer, joined by a c10d process group. Rank 0 gives orders, and the others follow them.
// Between orders it greets them every second, so that the group's timeout measures silence and not the wait for a
// batch. If a rank dies or stays silent, every call that needs it throws Error, then and afterwards.
class Ranks {
 public:
  enum class Order { kNone, kRunMicroBatches, kSumGradients, kSumLogprobs, kUpdate, kGatherState, kRestore, kLeave };

  // The name under which torch.distributed has registered the group. With an empty one this process is alone.
  explicit Ranks(const std::string& group_name);
  ~Ranks();

  int rank() const { return rank_; }
  int count() const { return count_; }
  bool leads() const { return rank_ == 0; }

  // On rank 0, sends the order, and keeps this process's other threads from the group while the result is held. On the
  // others it does nothing, so all can carry out an order with the same code.
  [[nodiscard]] std::unique_lock<std::mutex> lead(Order order);
  // On the others, waits for the next order.
  Order follow();

  // In place. Every rank must call these, in the same order.
  void sum(const at::Tensor& x);
  void broadcast(const at::Tensor& x, int from);
  std::vector<std::int64_t> from_leader(const std::vector<std::int64_t>& words);
  // Each rank's values, of which all have the same number.
  std::vector<std::vector<double>> from_each(const std::vector<double>& values);

  // Of a host tensor, between these two ranks alone.
  void send(const at::Tensor& x, int from, int to);

 private:
  struct Group;
  std::unique_ptr<Group> group_;
  int rank_ = 0, count_ = 1;
};

}  // namespace noria::train
