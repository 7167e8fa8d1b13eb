#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "noria/model/cuda/launches.h"

// Runs the kernels on one of torch's devices: on a GPU's current stream, or for the CPU under the emulator.
namespace noria::model::cuda {

// Whether this build has the kernels for GPUs.
bool is_built();
// False for a GPU before Ampere, and for any device of which this build cannot tell.
bool has_bf16(c10::Device device);

// Throws Error if it cannot start.
void launch(c10::Device device, const Launch& arguments);

struct EmulatedWork {
  std::int64_t launches = 0;
  // Of activations, logits and weights, as the threads load and store them.
  std::int64_t bytes = 0;
};
// By kernel, what this thread has emulated since its last call.
std::map<std::string, EmulatedWork> take_emulated_work();

// Makes CUDA graphs. Their temporaries share one pool, so they must run one at a time, and not outlive the recorder.
class Recorder {
 public:
  explicit Recorder(c10::Device device);
  ~Recorder();

  // On a GPU, runs `work` and returns what repeats the device's part of it. It must not wait for the device. For the
  // CPU the result is `work` itself.
  std::function<void()> record(std::function<void()> work);

 private:
  class Pool;
  std::unique_ptr<Pool> pool_;
};

}  // namespace noria::model::cuda
