#pragma once

#include "noria/model/cuda/launches.h"

// The two builds of the kernels.
namespace noria::model::cuda {

// On host memory. Returns the bytes that its threads have moved, when they have ended.
std::int64_t run_emulated(const Launch& launch);

// Only in a build with NORIA_CUDA. Queues it on a cudaStream_t, and returns null or CUDA's name for the error.
const char* run_on_gpu(const Launch& launch, int device, void* stream);

}  // namespace noria::model::cuda
