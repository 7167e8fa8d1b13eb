#pragma once

#include <boost/describe/class.hpp>
#include <optional>
#include <string>

namespace noria::model {

// The last two are the kernels of other devices, which lets them be tested without those devices.
enum class CpuKernels { kVector, kPortable, kEmulated };

struct ModelOptions {
  // A torch device, such as "cpu" or "cuda:1".
  std::string device = "cpu";
  // Whether activations meet the weights in bf16 rather than fp32. Absent: on a GPU that multiplies in bf16, and on
  // any other device but the CPU if the weights are bf16.
  std::optional<bool> bf16;
  CpuKernels cpu_kernels = CpuKernels::kVector;
};
BOOST_DESCRIBE_STRUCT(ModelOptions, (), (device, bf16, cpu_kernels))

}  // namespace noria::model
