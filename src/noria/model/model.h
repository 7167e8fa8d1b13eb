#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "noria/model/attention.h"
#include "noria/model/config.h"
#include "noria/model/model_options.h"

namespace noria {
class Checkpoint;
}

namespace noria::model {

// With its index. Throws BadInput if it cannot hold a tensor.
at::Device usable_device(const std::string& name);

class FusedKernels;
class Kernels;
class PortableKernels;

// The backward pass adds into `grad`, which is fp32, and which is defined only for what is being trained.
struct Parameter {
  at::Tensor value;
  at::Tensor grad{};
  // The checkpoint's own values, on the host, if `value` is their rounding to bf16.
  at::Tensor exact{};

  const at::Tensor& stored() const { return exact.defined() ? exact : value; }
};

struct Linear {
  // As in transformers, such as "model.layers.0.self_attn.q_proj".
  std::string name;
  // The place in Model::linears().
  std::size_t index = 0;
  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  // The inputs and outputs of all the layers before it.
  std::int64_t factor_offset = 0;
};

struct Layer {
  const Parameter* attention_norm = nullptr;
  const Parameter* mlp_norm = nullptr;
  // Null unless Config::qk_norm.
  const Parameter* q_norm = nullptr;
  const Parameter* k_norm = nullptr;
  Linear q, k, v, o, gate, up, down;
};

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
  HeadShape head_shape() const;
  // Config::rope_frequencies, on the device.
  const at::Tensor& rope_frequencies() const { return rope_frequencies_; }

  const Kernels& kernels() const { return *kernels_; }
  // The same, or null if they are of another kind. The fused kernels are portable ones too.
  const PortableKernels* portable() const { return portable_; }
  const FusedKernels* fused() const { return fused_.get(); }

  const Parameter& embedding() const { return *embedding_; }
  const std::vector<Layer>& layers() const { return layers_; }
  const Parameter& final_norm() const { return *final_norm_; }
  const Linear& head() const { return linears_.back(); }
  // Every linear layer, the head last.
  const std::vector<Linear>& linears() const { return linears_; }

  // Every tensor of the checkpoint, also those that the decoder does not read.
  std::map<std::string, Parameter>& parameters() { return parameters_; }
  const std::map<std::string, Parameter>& parameters() const { return parameters_; }
  // The parameter that the decoder reads for this name: the embedding for a stored copy of a tied head, and null for
  // a buffer that it does not use.
  Parameter* source_of(const std::string& name) const;

 private:
  void choose_arithmetic(const Checkpoint& checkpoint, const ModelOptions& options);
  void load(const Checkpoint& checkpoint);
  const Linear& add_linear(const std::string& name, const Parameter* weight, const Parameter* bias);
  const Parameter* take(const std::string& name, at::IntArrayRef shape);
  Linear take_linear(const std::string& name, std::int64_t out, std::int64_t in, bool bias);
  Layer take_layer(const std::string& prefix);
  void take_all();

  Config config_;
  at::Device device_;
  at::ScalarType compute_type_ = at::kFloat;
  const Kernels* kernels_ = nullptr;
  const PortableKernels* portable_ = nullptr;
  std::shared_ptr<const FusedKernels> fused_;
  at::Tensor rope_frequencies_;
  std::map<std::string, Parameter> parameters_;
  std::map<std::string, Parameter*> sources_;
  const Parameter* embedding_ = nullptr;
  const Parameter* final_norm_ = nullptr;
  std::vector<Layer> layers_;
  std::vector<Linear> linears_;
};

}  // namespace noria::model
