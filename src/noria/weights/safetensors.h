#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "noria/weights/tensor.h"

namespace noria {

using Metadata = std::map<std::string, std::string, std::less<>>;

// A safetensors file whose header has been checked against every rule of the format. Copies share the mapping.
class Safetensors {
 public:
  // Maps the file. Throws NotFound, or Corrupt with a message that names the file.
  static Safetensors open(const std::filesystem::path& path);
  // The bytes must outlive the result. `origin` names them in messages.
  static Safetensors parse(Bytes bytes, std::string origin);

  // Sorted by name.
  const std::vector<TensorView>& tensors() const { return tensors_; }
  const TensorView* find(std::string_view name) const;
  const Metadata& metadata() const { return metadata_; }
  const std::string& origin() const { return origin_; }
  // The whole file.
  Bytes bytes() const { return bytes_; }

 private:
  std::shared_ptr<const void> mapping_;
  Bytes bytes_;
  std::string origin_;
  std::vector<TensorView> tensors_;
  Metadata metadata_;
};

// Looks a name up in tensors that are sorted by name. Null if it is absent.
const TensorView* find_tensor(std::span<const TensorView> tensors, std::string_view name);

// Streams a safetensors file without copying the tensors, in the order that keeps each of them aligned.
// Throws BadInput for a repeated name, or for data that does not fit its shape.
void write_safetensors(std::span<const TensorView> tensors, const Metadata& metadata, const ByteSink& sink);
std::string serialize_safetensors(std::span<const TensorView> tensors, const Metadata& metadata);
// Creates or replaces the file, and its folders, in one step.
void save_safetensors(std::span<const TensorView> tensors, const Metadata& metadata, const std::filesystem::path& path);

}  // namespace noria
