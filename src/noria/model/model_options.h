#pragma once

#include <optional>
#include <string>

namespace noria::model {

struct ModelOptions {
  // A torch device, such as "cpu" or "cuda:1".
  std::string device = "cpu";
  // Whether activations meet the weights in bf16 rather than fp32. Absent: on any device but the CPU, if the weights
  // are bf16.
  std::optional<bool> bf16;
  // Use the kernels of the other devices on the CPU too, which lets them be tested without those devices.
  bool portable_kernels = false;
};

}  // namespace noria::model
