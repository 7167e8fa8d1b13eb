#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "noria/weights/hash.h"

// Deltas between checkpoints on disk. A checkpoint is a .safetensors file or a folder. A failure leaves no output.
namespace noria {

enum class DeltaFormat { kNoria, kTrl };

// TRL's files may lack what is optional here.
struct DeltaSummary {
  std::string format;
  std::uint64_t format_version = 0;
  std::uint64_t bytes = 0;
  std::uint64_t changed = 0;
  std::optional<std::uint64_t> elements;
  std::optional<Hash> base_hash;
  std::optional<Hash> result_hash;
};

void diff_checkpoints(const std::filesystem::path& before, const std::filesystem::path& after,
                      const std::filesystem::path& output, DeltaFormat format);

// The output has the form of `before`: its shards, their headers and, for a folder, its other files.
void apply_delta(const std::filesystem::path& before, const std::filesystem::path& delta,
                 const std::filesystem::path& output);

// Checks all that can be checked without the weights.
DeltaSummary inspect_delta(const std::filesystem::path& delta);

}  // namespace noria
