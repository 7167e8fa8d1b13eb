#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "noria/sync/chain.h"

namespace noria {

// Writes a version, by default the newest, as a folder that transformers or PEFT loads, and returns which it was.
// The folder must be absent or empty, and stays so on failure.
VersionId pull(std::shared_ptr<Bucket> bucket, std::optional<Version> version, const std::filesystem::path& folder,
               const BaseResolver& resolve_base);

}  // namespace noria
