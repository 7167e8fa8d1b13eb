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
  // The bytes must outlive the result, which they do if it is given their owner. `origin` names them in messages.
  static Safetensors parse(Bytes bytes, std::string origin, std::shared_ptr<const void> owner = nullptr);

  // Sorted by name.
  const std::vector<TensorView>& tensors() const { return tensors_; }
  const TensorView* find(std::string_view name) const { return find_tensor(tensors_, name); }
  const Metadata& metadata() const { return metadata_; }
  const std::string& origin() const { return origin_; }
  // The whole file.
  Bytes bytes() const { return bytes_; }

 private:
  std::shared_ptr<const void> owner_;
  Bytes bytes_;
  std::string origin_;
  std::vector<TensorView> tensors_;
  Metadata metadata_;
};

// A file yet to be written: these bytes, then the data of these tensors, whose order keeps each of them aligned.
struct SafetensorsPlan {
  std::string header;
  std::vector<TensorView> tensors;
};

// Throws BadInput for a repeated name, or for data that does not fit its shape.
SafetensorsPlan plan_safetensors(std::span<const TensorView> tensors, const Metadata& metadata);
// Streams the file without copying the tensors.
void write_safetensors(std::span<const TensorView> tensors, const Metadata& metadata, const ByteSink& sink);
std::string serialize_safetensors(std::span<const TensorView> tensors, const Metadata& metadata);
// Creates or replaces the file, and its folders, in one step.
void save_safetensors(std::span<const TensorView> tensors, const Metadata& metadata, const std::filesystem::path& path);

}  // namespace noria
