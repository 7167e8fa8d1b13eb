#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "noria/sync/chain.h"

namespace noria {

struct Verdict {
  Version version = 0;
  // Empty if the manifest cannot be read.
  std::string kind;
  std::uint64_t bytes = 0;
  std::optional<Hash> weights_hash;
  // Empty if all is well.
  std::string problem;
};

// Fetches every object and replays every delta, and reports on each manifest, oldest first. It works on a copy of the
// weights in a scratch file. Throws NotFound if the bucket has no version.
void verify(std::shared_ptr<Bucket> bucket, const BaseResolver& resolve_base,
            const std::function<void(const Verdict&)>& report);

}  // namespace noria
