#include <cuda_runtime.h>

#include "noria/model/cuda/backends.h"
#include "noria/model/cuda/kernels.cuh"

namespace noria::model::cuda {
namespace {

// How many blocks must fit a multiprocessor at once, which bounds the registers. Zero leaves it to the compiler.
template <class Own>
constexpr int kLeastBlocks = 0;
template <class Own>
  requires requires { Own::kLeastBlocks; }
constexpr int kLeastBlocks<Own> = Own::kLeastBlocks;

template <class Args>
__global__ void __launch_bounds__(Kernel<Args>::kMostThreads, kLeastBlocks<Kernel<Args>>)
    kernel(const __grid_constant__ Args args) {
#if __CUDA_ARCH__ >= 900
  // Later kernels are set up while this one runs, and each waits for the writes of the one before it.
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  if constexpr (!requires { Kernel<Args>::kAwaitsItself; }) await_earlier();
  __shared__ typename Kernel<Args>::Shared shared;
  Kernel<Args>::run(args, shared);
  // Even with nothing to do, since the next kernel takes this one's end for the end of all before it.
  await_earlier();
}

template <class Args>
cudaError_t start(const Args& args, cudaStream_t stream) {
  const Grid grid = Kernel<Args>::grid(args);
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  // Only code for sm_90 or later has the wait, and a newer GPU may be running older code.
  cudaFuncAttributes compiled{};
  if (const cudaError_t status = cudaFuncGetAttributes(&compiled, kernel<Args>); status != cudaSuccess) return status;
  const bool overlaps = compiled.ptxVersion >= 90;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), 0, stream, &early, overlaps ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel<Args>, args);
}

}  // namespace

const char* run_on_gpu(const Launch& launch, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    status = std::visit([&](const auto& args) { return start(args, static_cast<cudaStream_t>(stream)); }, launch);
  }
  if (status == cudaSuccess) return nullptr;
  // Clears it.
  cudaGetLastError();
  return cudaGetErrorString(status);
}

}  // namespace noria::model::cuda
