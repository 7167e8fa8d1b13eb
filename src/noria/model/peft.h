#pragma once

#include <filesystem>
#include <string>

#include "noria/model/adapter.h"
#include "noria/weights/checkpoint.h"

// Adapters as PEFT stores them: adapter_config.json and adapter_model.safetensors.
namespace noria::model {

Files to_peft(const Adapter& adapter, const Model& model, const std::string& base_model_name);

// Throws BadInput for an option that is not plain LoRA or a tensor that does not fit the model, and Corrupt.
Adapter from_peft(const Files& files, const Model& model);

// Throws BadInput if from_peft() would, whatever the model's weights and the tensors' shapes.
void check_plain_lora(const Files& files, const Config& config);

// Throws NotFound if there is no config, and Corrupt if there are no weights beside it.
Files read_peft_folder(const std::filesystem::path& folder);

// PEFT's name for the "A" or "B" factor of a layer.
std::string peft_tensor_name(const Linear& linear, std::string_view factor);

}  // namespace noria::model
