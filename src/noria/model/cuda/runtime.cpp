#include "noria/model/cuda/runtime.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/Type.h>

#include "noria/base/error.h"
#include "noria/model/cuda/backends.h"

#ifdef NORIA_CUDA
#include <cuda_runtime_api.h>
#endif

namespace noria::model::cuda {
namespace {

thread_local std::map<std::string, EmulatedWork> emulated_work;

std::string name_of(const Launch& arguments) {
  const std::string name = std::visit([](const auto& own) { return c10::demangle(typeid(own).name()); }, arguments);
  return name.substr(name.rfind(':') + 1);
}

}  // namespace

#ifdef NORIA_CUDA
bool is_built() { return true; }

bool has_bf16(c10::Device device) {
  int major = 0;
  return device.is_cuda() &&
         cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index()) == cudaSuccess && major >= 8;
}
#else
bool is_built() { return false; }
bool has_bf16(c10::Device /*device*/) { return false; }
#endif

void launch(c10::Device device, const Launch& arguments) {
  if (device.is_cpu()) {
    EmulatedWork& work = emulated_work[name_of(arguments)];
    work = {work.launches + 1, work.bytes + run_emulated(arguments)};
    return;
  }
#ifdef NORIA_CUDA
  const c10::DeviceGuard guard(device);
  void* stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
  if (const char* error = run_on_gpu(arguments, device.index(), stream))
    throw Error("{}: {}", name_of(arguments), error);
#else
  throw Error("this Noria was built without nvcc");
#endif
}

std::map<std::string, EmulatedWork> take_emulated_work() { return std::exchange(emulated_work, {}); }

}  // namespace noria::model::cuda
