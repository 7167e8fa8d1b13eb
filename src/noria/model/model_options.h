#pragma once

#include <string>

namespace noria::model {

struct ModelOptions {
  // A torch device, such as "cpu" or "cuda:1".
  std::string device = "cpu";
  // Use the kernels of the other devices on the CPU too, which lets them be tested without those devices.
  bool portable_kernels = false;
};

}  // namespace noria::model
