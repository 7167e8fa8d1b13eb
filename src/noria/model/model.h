#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "noria/model/config.h"
#include "noria/model/model_options.h"

namespace noria::model {

class Kernels;

// The backward pass adds into `grad`, which is fp32, and which is defined only for what is being trained.
struct Parameter {
  at::Tensor value;
  at::Tensor grad;
};

struct Linear {
  // As in transformers, such as "model.layers.0.self_attn.q_proj".
  std::string name;
  // The place in Model::linears().
  std::size_t index = 0;
  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
};

struct Layer {
  const Parameter* attention_norm = nullptr;
  const Parameter* mlp_norm = nullptr;
  // Null unless Config::qk_norm.
  const Parameter* q_norm = nullptr;
  const Parameter* k_norm = nullptr;
  Linear q, k, v, o, gate, up, down;
};

// The weights of a decoder, as the checkpoint stores them: same names, types and layout.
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
  const Kernels& kernels() const { return *kernels_; }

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
  const Parameter* take(const std::string& name, at::IntArrayRef shape);
  Linear take_linear(const std::string& name, std::int64_t out, std::int64_t in, bool bias);
  Layer take_layer(const std::string& prefix);
  void take_all();
  void choose_arithmetic(const ModelOptions& options);

  Config config_;
  at::Device device_;
  at::ScalarType compute_type_ = at::kFloat;
  const Kernels* kernels_ = nullptr;
  std::map<std::string, Parameter> parameters_;
  std::map<std::string, Parameter*> sources_;
  const Parameter* embedding_ = nullptr;
  const Parameter* final_norm_ = nullptr;
  std::vector<Layer> layers_;
  std::vector<Linear> linears_;
};

}  // namespace noria::model
