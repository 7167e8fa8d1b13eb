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
  // A kernel is set up while the one before it runs, and waits here for that one's writes.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  __shared__ typename Kernel<Args>::Shared shared;
  Kernel<Args>::run(args, shared);
}

template <class Args>
cudaError_t start(const Args& args, bool overlaps, cudaStream_t stream) {
  const Grid grid = Kernel<Args>::grid(args);
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), 0, stream, &early, overlaps ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel<Args>, args);
}

}  // namespace

const char* run_on_gpu(const Launch& launch, int device, void* stream) {
  int major = 0;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status == cudaSuccess) {
    status = std::visit([&](const auto& args) { return start(args, major >= 9, static_cast<cudaStream_t>(stream)); },
                        launch);
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(cudaGetLastError());
}

}  // namespace noria::model::cuda
