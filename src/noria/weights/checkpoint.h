#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "noria/weights/safetensors.h"

namespace noria {

// Small files held in memory, by file name.
using Files = std::map<std::string, std::string>;

inline constexpr std::string_view kWeightsFile = "model.safetensors";
inline constexpr std::string_view kShardIndexFile = "model.safetensors.index.json";

// The mapped weights of a model: one .safetensors file, or a folder with one such file or with shards and their index.
class Checkpoint {
 public:
  // Throws NotFound if the weights or a shard are missing, and Corrupt if a file is cut or the index is wrong.
  static Checkpoint open(const std::filesystem::path& path);

  // Sorted by name, and valid as long as this object or a copy of it.
  const std::vector<TensorView>& tensors() const { return tensors_; }
  const TensorView* find(std::string_view name) const { return find_tensor(tensors_, name); }
  // Each shard's origin() is its path.
  const std::vector<Safetensors>& shards() const { return shards_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::vector<Safetensors> shards_;
  std::vector<TensorView> tensors_;
};

// The config, tokenizer and template files of a model folder: what transformers needs beside the weights.
Files read_model_files(const std::filesystem::path& folder);

}  // namespace noria
