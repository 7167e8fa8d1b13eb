#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "noria/model/loader.h"
#include "noria/model/model_options.h"

namespace noria {
class Checkpoint;
}

namespace noria::model {

// With its index. Throws BadInput if it cannot hold a tensor.
at::Device usable_device(const std::string& name);

class Block;
class FusedKernels;
class Kernels;
class PortableKernels;

// A StepSpec with its weights.
struct Step {
  const Parameter* norm;
  // Null if there is none.
  const Parameter* post_norm;
  std::shared_ptr<const Block> block;
};

// The layers that an adapter may cover, without reading any weights.
std::vector<std::string> linear_names(const Config& config);

// The weights of a decoder, as the checkpoint stores them: same names and layout, and the same types unless the model
// computes in bf16.
class Model {
 public:
  // Throws BadInput or Corrupt, naming the file, option or tensor at fault.
  Model(const std::filesystem::path& folder, const ModelOptions& options);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const Config& config() const { return config_; }
  at::Device device() const { return device_; }
  // Of activations, and of cached keys and values.
  at::ScalarType compute_type() const { return compute_type_; }
  std::int64_t activation_bytes() const { return static_cast<std::int64_t>(c10::elementSize(compute_type_)); }
  const Inventory& inventory() const { return inventory_; }
  // Those of one of the inventory's, on the device.
  const at::Tensor& rope_frequencies(std::size_t rope) const { return rope_frequencies_[rope]; }

  const Kernels& kernels() const { return *kernels_; }
  // The same, or null if they are of another kind. The fused kernels are portable ones too.
  const PortableKernels* portable() const { return portable_; }
  const FusedKernels* fused() const { return fused_.get(); }

  const Parameter& embedding() const { return *embedding_; }
  // Config::embedding_scale, which transformers rounds to the compute type.
  double embedding_scale() const;
  // Two for each layer.
  const std::vector<Step>& steps() const { return steps_; }
  const Parameter& final_norm() const { return *final_norm_; }
  const Linear& head() const { return linears().back(); }
  // Every linear layer, the head last.
  const std::vector<Linear>& linears() const { return inventory_.linears; }

  // Every tensor of the checkpoint, also those that the decoder does not read.
  std::map<std::string, Parameter>& parameters() { return parameters_; }
  const std::map<std::string, Parameter>& parameters() const { return parameters_; }
  // The parameter that the decoder reads for this name: the embedding for a stored copy of a tied head, and null for
  // a tensor that it does not use.
  Parameter* source_of(const std::string& name) const;

 private:
  void choose_arithmetic(const Checkpoint& checkpoint, const ModelOptions& options);
  void load(const Checkpoint& checkpoint);
  void assemble();

  Config config_;
  at::Device device_;
  at::ScalarType compute_type_ = at::kFloat;
  const Kernels* kernels_ = nullptr;
  const PortableKernels* portable_ = nullptr;
  std::shared_ptr<const FusedKernels> fused_;
  std::vector<at::Tensor> rope_frequencies_;
  std::map<std::string, Parameter> parameters_;
  const Parameter* embedding_ = nullptr;
  const Parameter* final_norm_ = nullptr;
  std::vector<Step> steps_;
  Inventory inventory_;
};

}  // namespace noria::model
