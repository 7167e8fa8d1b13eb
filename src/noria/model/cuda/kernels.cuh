#pragma once

// A Kernel for each kind of Launch.
#include "noria/model/cuda/adapted_swiglu.cuh"
#include "noria/model/cuda/draw.cuh"
#include "noria/model/cuda/few_rows.cuh"
#include "noria/model/cuda/gather.cuh"
#include "noria/model/cuda/lora.cuh"
#include "noria/model/cuda/paged_attention.cuh"
#include "noria/model/cuda/rms_norm.cuh"
#include "noria/model/cuda/rope.cuh"
#include "noria/model/cuda/softmax.cuh"
#include "noria/model/cuda/swiglu.cuh"
