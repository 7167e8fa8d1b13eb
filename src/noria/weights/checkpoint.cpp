#include "noria/weights/checkpoint.h"

#include <fnmatch.h>
#include <simdjson.h>

#include <algorithm>
#include <array>
#include <set>

#include "noria/base/error.h"
#include "noria/base/files.h"

namespace noria {
namespace {

namespace fs = std::filesystem;

// Tensor name to shard name.
std::map<std::string, std::string> read_shard_index(const fs::path& path) {
  std::map<std::string, std::string> shard_of;
  try {
    simdjson::dom::parser parser;
    const simdjson::padded_string text(read_file(path));
    for (const auto [tensor, shard] : simdjson::dom::object(parser.parse(text)["weight_map"])) {
      const fs::path name{std::string_view(shard)};
      if (name.has_parent_path()) throw Corrupt("{} names {}, outside its folder", path.string(), name.string());
      shard_of.emplace(tensor, name.string());
    }
  } catch (const simdjson::simdjson_error& error) {
    throw Corrupt("{} is not a valid shard index: {}", path.string(), error.what());
  }
  return shard_of;
}

fs::path find_only_file(const fs::path& folder) {
  if (fs::exists(folder / kWeightsFile)) return folder / kWeightsFile;
  std::vector<fs::path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") found.push_back(entry.path());
  }
  if (found.empty()) throw NotFound("there is no .safetensors file in {}", folder.string());
  if (found.size() > 1 || fnmatch("*[0-9]-of-[0-9]*", found[0].filename().c_str(), 0) == 0) {
    throw NotFound("{} has shards but no {}", folder.string(), kShardIndexFile);
  }
  return found[0];
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& path) {
  if (!fs::exists(path)) throw NotFound("there is no file or folder {}", path.string());
  std::map<std::string, std::string> shard_of;
  std::set<fs::path> files;
  if (!fs::is_directory(path)) {
    files.insert(path);
  } else if (fs::exists(path / kShardIndexFile) && !fs::exists(path / kWeightsFile)) {
    shard_of = read_shard_index(path / kShardIndexFile);
    for (const auto& [tensor, shard] : shard_of) files.insert(path / shard);
  } else {
    files.insert(find_only_file(path));
  }

  Checkpoint checkpoint;
  checkpoint.path_ = path;
  std::vector<TensorView> tensors;
  for (const fs::path& file : files) {
    const Safetensors& shard = checkpoint.shards_.emplace_back(Safetensors::open(file));
    tensors.insert(tensors.end(), shard.tensors().begin(), shard.tensors().end());
  }
  try {
    checkpoint.tensors_ = sorted_by_name(tensors);
  } catch (const BadInput& error) {
    throw Corrupt("in the shards of {}, {}", path.string(), error.what());
  }
  for (const auto& [tensor, shard] : shard_of) {
    if (!checkpoint.find(tensor))
      throw Corrupt("{} lacks tensor {}, which the index lists", (path / shard).string(), tensor);
  }
  return checkpoint;
}

Files read_model_files(const fs::path& folder) {
  // A fixed list, since these files are published and a model's folder may hold anything else, secrets included.
  constexpr std::array kNames = {"added_tokens.json",
                                 "chat_template.jinja",
                                 "chat_template.json",
                                 "config.json",
                                 "generation_config.json",
                                 "merges.txt",
                                 "special_tokens_map.json",
                                 "tokenizer.json",
                                 "tokenizer.model",
                                 "tokenizer_config.json",
                                 "vocab.json",
                                 "vocab.txt",
                                 "preprocessor_config.json",
                                 "processor_config.json"};
  Files files;
  for (const char* name : kNames) {
    if (fs::is_regular_file(folder / name)) files.emplace(name, read_file(folder / name));
  }
  return files;
}

}  // namespace noria
