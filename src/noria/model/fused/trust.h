#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "noria/model/config/dense.h"
#include "noria/model/fused/fused_kernels.h"

namespace noria::model {

// For each fusion, why it is not used. Empty if it is.
using Objections = std::array<std::string, kFusionNames.size()>;

// Compares each fusion that fits the model's sizes with its twin, on that device. `candidate` makes the kernels that
// have one fusion alone.
Objections examine_kernels(const DenseShape& shape, at::Device device,
                           const std::function<std::unique_ptr<PortableKernels>(Fusions)>& candidate);

// The same for the real kernels, once in a process for each device and set of sizes.
const Objections& objections_to_kernels(const DenseShape& shape, at::Device device);

// With the fusions that met no objection.
std::shared_ptr<const FusedKernels> trusted_kernels(const Objections& objections);

}  // namespace noria::model
