#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace noria {

struct PublisherOptions {
  // A bucket holds one run. Publishing to a bucket with the same id continues that run; another id is refused.
  std::string run_id;
  // The Hub id or folder of the model that the run starts from.
  std::string base_model;
  // The newest versions that pruning keeps. 0 keeps every version.
  std::size_t keep_versions = 8;
  // The longest that any call waits for the bucket.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// Twelve random hexadecimal digits, fit for a run id.
std::string random_id();

}  // namespace noria
