#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"

// Weights that outlast the pruning of versions, as docs/resume.md specifies them: a run's best, and its final ones.
namespace noria::resume {

inline constexpr const char* kResultFolder = "results";

struct Result {
  // "best" or "final".
  std::string kind;
  // Of the trainer that stored it.
  std::int64_t generation = 0;
  std::int64_t step = 0;
  Version version = 0;
  // Of a best one: its held-out reward, and what tells the evaluations that can be compared with that.
  std::optional<double> reward{};
  std::string evaluation{};
  std::vector<ObjectRef> objects{};

  std::string name() const;
};

// Stores the folder's files. A best one then replaces the earlier ones of its evaluation.
void write_result(Bucket& bucket, Result result, const std::filesystem::path& folder);
// Oldest first. Damaged records are passed over with a warning.
std::vector<Result> list_results(Bucket& bucket);
// Checks every hash. The folder must be absent or empty, and stays so on failure.
void read_result(Bucket& bucket, const Result& result, const std::filesystem::path& folder);
void remove_result(Bucket& bucket, const Result& result);
// Throws NotFound or Corrupt as read_result() would.
void verify_result(Bucket& bucket, const Result& result);

}  // namespace noria::resume
