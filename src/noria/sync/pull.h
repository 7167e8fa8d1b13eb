#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>

#include "noria/sync/chain.h"

namespace noria {

// Each version that the bucket keeps, with its step if a readable manifest names one.
std::map<Version, std::optional<std::int64_t>> list_versions(std::shared_ptr<Bucket> bucket);

// Writes a version, by default the newest, as a folder that transformers or PEFT loads, and returns which it was.
// The folder must be absent or empty, and stays so on failure.
VersionId pull(std::shared_ptr<Bucket> bucket, std::optional<Version> version, const std::filesystem::path& folder,
               const BaseResolver& resolve_base);

}  // namespace noria
