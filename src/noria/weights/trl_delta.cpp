#include "noria/weights/trl_delta.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/base/numbers.h"
#include "noria/weights/scan.h"

namespace noria {
namespace {

constexpr std::string_view kFormat = "sparse_weight_patch";
constexpr const char* kBaseHashKey = "noria_base_hash";
constexpr const char* kResultHashKey = "noria_result_hash";

struct Suffixes {
  std::string_view format;
  std::string_view positions;
  std::string_view values;
};
constexpr Suffixes kFirstFormat = {"trl", ".indices", ".values"};
constexpr Suffixes kSecondFormat = {"trl-idx", ".idx", ".val"};

bool uses(const Safetensors& file, const Suffixes& suffixes) {
  return !file.tensors().empty() && std::ranges::all_of(file.tensors(), [&](const TensorView& tensor) {
    return tensor.name.ends_with(suffixes.positions) || tensor.name.ends_with(suffixes.values);
  });
}

// Signed numbers are positions. Unsigned ones are gaps: the count of unchanged elements since the last change.
std::vector<std::uint64_t> read_positions(const TensorView& stored) {
  const bool are_gaps = stored.dtype == Dtype::kU16 || stored.dtype == Dtype::kU32;
  if (!are_gaps && stored.dtype != Dtype::kI32) throw Corrupt("{} is {}", stored.name, stored.describe());
  std::vector<std::uint64_t> positions(stored.elements());
  std::int64_t last = -1;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const std::uint32_t number = stored.dtype == Dtype::kU16 ? load_word<std::uint16_t>(stored.data, i)
                                                             : load_word<std::uint32_t>(stored.data, i);
    const std::int64_t position = are_gaps ? last + 1 + number : static_cast<std::int32_t>(number);
    if (position <= last) throw Corrupt("the positions in {} do not rise", stored.name);
    positions[i] = last = position;
  }
  return positions;
}

// Appends the positions and new values of a tensor's changed elements, and returns their number.
std::int64_t append_changes(const TensorView& before, const TensorView& after, ScratchFile& indices,
                            ScratchFile& values) {
  const WordFormat format = WordFormat::of(after.dtype);
  const std::size_t width = format.bytes * format.words_per_element;
  std::int64_t count = 0;
  BlockOffsets offsets;
  std::vector<std::int32_t> positions;
  std::string content;
  for (std::size_t offset = 0; offset < after.data.size(); offset += kBlockBytes) {
    const Bytes block = slice(after.data, offset, kBlockBytes);
    const std::size_t found =
        scan_kernels().find_changes(before.data.subspan(offset, block.size()), block, format.bytes, offsets);
    for (const std::size_t word : std::span(offsets).first(found)) {
      const std::size_t position = (offset + word * format.bytes) / width;
      if (position > INT32_MAX || dtype_bits(after.dtype) < 8) {
        throw BadInput("TRL's format cannot index tensor {}, which is {}", after.name, after.describe());
      }
      if (!positions.empty() && positions.back() == static_cast<std::int32_t>(position)) continue;
      positions.push_back(static_cast<std::int32_t>(position));
      content += text_of(after.data.subspan(position * width, width));
    }
    if (content.size() >= kChunkBytes || offset + block.size() == after.data.size()) {
      indices.append(std::as_bytes(std::span(positions)));
      values.append(bytes_of(content));
      count += std::ssize(positions);
      positions.clear();
      content.clear();
    }
  }
  return count;
}

}  // namespace

bool TrlDelta::recognises(const Safetensors& file) {
  const auto format = file.metadata().find("format");
  return (format != file.metadata().end() && format->second == kFormat) || uses(file, kFirstFormat) ||
         uses(file, kSecondFormat);
}

TrlDelta::TrlDelta(Safetensors file) : file_(std::move(file)) {
  const std::string& origin = file_.origin();
  if (field("sparse") == "False") throw BadInput("{} is one of TRL's anchors: a checkpoint, not a delta", origin);
  if (const auto version = field("version"); !version.empty() && version != "1") {
    throw BadInput("{} has version {} of TRL's format, and this Noria reads version 1", origin, version);
  }
  if (const auto encoding = field("encoding"); !encoding.empty() && encoding != "raw" && encoding != "gap_delta") {
    throw BadInput("{} uses the encoding {}; only raw and gap_delta are supported", origin, encoding);
  }
  const Suffixes& suffixes = uses(file_, kSecondFormat) ? kSecondFormat : kFirstFormat;
  format_ = suffixes.format;
  try {
    for (const TensorView& values : file_.tensors()) {
      if (!values.name.ends_with(suffixes.values)) continue;
      const std::string name = values.name.substr(0, values.name.size() - suffixes.values.size());
      const TensorView* stored = file_.find(name + std::string(suffixes.positions));
      if (stored == nullptr || stored->elements() != values.elements() || dtype_bits(values.dtype) < 8) {
        throw Corrupt("{} does not have one position for each value", name);
      }
      if (field("encoding") == (stored->dtype == Dtype::kI32 ? "gap_delta" : "raw")) {
        throw Corrupt("{} is {}, which does not fit the encoding {}", stored->name, stored->describe(),
                      field("encoding"));
      }
      tensors_[name] = {read_positions(*stored), values.dtype, values.data};
    }
    if (2 * tensors_.size() != file_.tensors().size()) throw Corrupt("it has tensors other than positions with values");
  } catch (const Corrupt& error) {
    throw Corrupt("the delta {} is damaged: {}", origin, error.what());
  }
}

void TrlDelta::write(const Weights& before, const Weights& after, const ByteSink& sink) {
  ScratchFile indices;
  ScratchFile values;
  std::vector<TensorSpec> changed;
  for (std::size_t i = 0; i < after.tensors().size(); ++i) {
    const TensorView& tensor = after.tensors()[i];
    const std::int64_t count = append_changes(before.tensors()[i], tensor, indices, values);
    if (count > 0) changed.push_back({tensor.name, tensor.dtype, {count}});
  }

  Mapping<MutableBytes> all_indices = indices.map();
  Mapping<MutableBytes> all_values = values.map();
  const std::size_t total = indices.size() / sizeof(std::int32_t);
  std::vector<TensorView> parts;
  const auto add_part = [&](const TensorSpec& spec, MutableBytes& rest) {
    parts.push_back({spec, rest.first(spec.byte_size().value())});
    rest = rest.subspan(parts.back().data.size());
  };
  nlohmann::json names = nlohmann::json::array();
  for (const auto& [name, dtype, shape] : changed) {
    add_part({name + std::string(kFirstFormat.positions), Dtype::kI32, shape}, all_indices.bytes);
    add_part({name + std::string(kFirstFormat.values), dtype, shape}, all_values.bytes);
    names.push_back(name);
  }
  const double density = static_cast<double>(total) / std::max<std::uint64_t>(after.elements(), 1);
  write_safetensors(parts,
                    {{"format", std::string(kFormat)},
                     {"version", "1"},
                     {"sparse", "True"},
                     {"model_version", "0"},
                     {"num_changed_params", std::to_string(changed.size())},
                     {"total_changed_elements", std::to_string(total)},
                     {"total_elements", std::to_string(after.elements())},
                     {"sparsity", std::to_string(1 - density)},
                     {"changed_params", names.dump()},
                     {kBaseHashKey, before.hash().hex()},
                     {kResultHashKey, after.hash().hex()}},
                    sink);
}

std::string_view TrlDelta::field(std::string_view key) const {
  const auto found = file_.metadata().find(key);
  return found == file_.metadata().end() ? std::string_view() : found->second;
}

std::uint64_t TrlDelta::changed() const {
  std::uint64_t total = 0;
  for (const auto& [name, changes] : tensors_) total += changes.positions.size();
  return total;
}

std::optional<std::uint64_t> TrlDelta::elements() const { return parse_whole<std::uint64_t>(field("total_elements")); }

std::optional<Hash> TrlDelta::base_hash() const { return Hash::parse(field(kBaseHashKey)); }
std::optional<Hash> TrlDelta::result_hash() const { return Hash::parse(field(kResultHashKey)); }

void TrlDelta::check_fits(const Weights& weights) const {
  for (const auto& [name, changes] : tensors_) {
    const TensorView* tensor = find_tensor(weights.tensors(), name);
    if (tensor == nullptr) throw BadInput("{} changes tensor {}, which this model lacks", file_.origin(), name);
    if (tensor->dtype != changes.dtype) {
      throw BadInput("{} has {} values for tensor {}, which is {}", file_.origin(), dtype_name(changes.dtype), name,
                     tensor->describe());
    }
    if (!changes.positions.empty() && changes.positions.back() >= tensor->elements()) {
      throw BadInput("{} changes element {} of tensor {}, which is {}", file_.origin(), changes.positions.back(), name,
                     tensor->describe());
    }
  }
}

Hash TrlDelta::replay_chunk(const Weights& start, std::size_t chunk, const ByteSink& sink) const {
  const Chunk& old = start.chunks()[chunk];
  std::vector<std::byte> content(old.data.begin(), old.data.end());
  if (const auto found = tensors_.find(start.tensors()[old.tensor].name); found != tensors_.end()) {
    const auto& [positions, dtype, values] = found->second;
    const std::size_t width = dtype_bits(dtype) / 8;
    for (std::size_t i = std::ranges::lower_bound(positions, old.offset / width) - positions.begin();
         i < positions.size() && positions[i] * width < old.offset + content.size(); ++i) {
      std::memcpy(&content[positions[i] * width - old.offset], &values[i * width], width);
    }
  }
  sink(content);
  return hash_bytes(content);
}

}  // namespace noria
