#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "noria/serve/capacity.h"
#include "noria/serve/sampler.h"
#include "noria/weights/checkpoint.h"
#include "noria/weights/patch.h"

namespace noria::serve {

// An adapter as one runner holds it. Any thread may destroy it.
struct LoadedAdapter {
  virtual ~LoadedAdapter() = default;

  std::int64_t rank = 0;
  // False if its sequences can reuse nothing that others have computed.
  bool shares_prefixes = true;
};

// What a replica says about its model.
struct ModelCard {
  std::string engine;
  // As torch prints it.
  std::string dtype;
  // By vLLM's name for the method.
  std::optional<std::string> quantization{};
  std::int64_t vocab_size = 0;
  Tokens eos_tokens{};
  // The layers with experts times the experts of a token, if ModelRunner::routes() knows them.
  std::int64_t route_width = 0;
};

// The arithmetic of a replica: a model, and the tensors behind the slots and states that the scheduler hands out.
// Unless a method says otherwise, the engine's thread calls it.
class ModelRunner {
 public:
  virtual ~ModelRunner() = default;

  // Any thread may call these two.
  virtual ModelCard card() const = 0;
  virtual const Capacity& capacity() const = 0;

  // From PEFT's files. Several threads may call it at once, also during a step. Throws BadInput or Corrupt.
  virtual std::shared_ptr<const LoadedAdapter> load_adapter(const Files& files) = 0;

  // The forward pass of a plan. Each entry has an adapter of this runner's, or null for the base model.
  virtual void run(const Plan& plan, std::span<const LoadedAdapter* const> adapters) = 0;
  // Whether run() returns while a device still works.
  virtual bool is_asynchronous() const = 0;
  // Each request has its row among the last plan's outputs. With as many requests as outputs, they are in order.
  virtual std::vector<std::optional<Sampled>> sample(std::span<const SampleRequest> requests,
                                                     std::span<const std::int64_t> rows) = 0;
  // For each slot in turn, the route_width experts that its token went to, also if the slot was copied from another.
  virtual std::vector<std::int16_t> routes(std::span<const std::int64_t> /*slots*/) const { return {}; }

  // The checkpoint's tensors in host memory, for a follower to patch, or none if they cannot change. It is called once,
  // before the first step.
  virtual std::vector<MutableTensorView> stored_weights() = 0;
  // Takes up a patch that has just been committed to them.
  virtual void take_changes(const Patch& patch) = 0;
};

}  // namespace noria::serve
