#include <algorithm>
#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/weights/safetensors.h"

namespace noria {

SafetensorsPlan plan_safetensors(std::span<const TensorView> tensors, const Metadata& metadata) {
  SafetensorsPlan plan{.header = {}, .tensors = sorted_by_name(tensors)};
  std::ranges::stable_sort(plan.tensors, std::greater(), &TensorView::dtype);

  nlohmann::json header = nlohmann::json::object();
  for (const auto& [key, value] : metadata) header["__metadata__"][key] = value;
  std::size_t end = 0;
  for (const TensorView& tensor : plan.tensors) {
    if (tensor.name == "__metadata__") throw BadInput("a tensor cannot be named __metadata__");
    header[tensor.name] = {{"dtype", dtype_name(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {end, end + tensor.data.size()}}};
    end += tensor.data.size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t size = text.size();
  plan.header = std::string(text_of(std::as_bytes(std::span(&size, 1)))) + text;
  return plan;
}

void write_safetensors(std::span<const TensorView> tensors, const Metadata& metadata, const ByteSink& sink) {
  const SafetensorsPlan plan = plan_safetensors(tensors, metadata);
  sink(bytes_of(plan.header));
  for (const TensorView& tensor : plan.tensors) sink(tensor.data);
}

std::string serialize_safetensors(std::span<const TensorView> tensors, const Metadata& metadata) {
  std::string file;
  write_safetensors(tensors, metadata, [&](Bytes piece) { file += text_of(piece); });
  return file;
}

void save_safetensors(std::span<const TensorView> tensors, const Metadata& metadata,
                      const std::filesystem::path& path) {
  write_file(path, [&](const ByteSink& sink) { write_safetensors(tensors, metadata, sink); });
}

}  // namespace noria
