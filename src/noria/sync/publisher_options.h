#pragma once

#include <boost/describe/class.hpp>
#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "noria/base/types.h"

namespace noria {

class Scheduler;

struct PublisherOptions {
  // A bucket holds one run. Publishing to a bucket with the same id continues that run; another id is refused.
  std::string run_id;
  // The Hub id or folder of the model that the run starts from.
  std::string base_model;
  // The newest versions that pruning keeps. 0 keeps every version.
  std::size_t keep_versions = 8;
  // The longest that any call waits for the bucket.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // Called in the background before each manifest is written. It throws if another trainer has taken the run over.
  std::function<void()> check_ownership;
  // Called in the background once a version can be fetched.
  std::function<void(Version)> on_published;
  // Called in the background for the step that a version's manifest names.
  std::function<std::optional<std::int64_t>(Version)> step_of;
  // Runs the background work in place of threads, for simulations.
  Scheduler* scheduler = nullptr;
};
BOOST_DESCRIBE_STRUCT(PublisherOptions, (), (run_id, base_model, keep_versions))

}  // namespace noria
