#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "noria/base/mapping.h"
#include "noria/resume/prompt_ledger.h"
#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"

// Checkpoints in a bucket, as docs/resume.md specifies them: files first, and then a record that names them.
namespace noria::resume {

inline constexpr const char* kCheckpointFolder = "checkpoints";
// The trainer's tensors. A checkpoint's other files are the run's logs.
inline constexpr const char* kStateFile = "state.safetensors";

struct Progress {
  std::int64_t step = 0;
  // The trainer's newest version at that step.
  Version version = 0;
  double elapsed_s = 0;
  PromptLedger prompts{};
  bool operator==(const Progress&) const = default;
};

// A later trainer's checkpoint is newer whatever its step, because its history has replaced the earlier one's.
struct CheckpointId {
  std::int64_t generation = 0;
  std::int64_t step = 0;
  // Counts the trainer's uploads, so that a second try at one step has keys of its own.
  std::int64_t serial = 0;

  std::string name() const;
  auto operator<=>(const CheckpointId&) const = default;
};

// By file name.
using MappedFiles = std::map<std::string, Mapping<Bytes>>;

struct Snapshot {
  Progress progress;
  MappedFiles files;
};

void write_checkpoint(Bucket& bucket, CheckpointId id, const Snapshot& snapshot);

// The finished ones, oldest first.
std::vector<CheckpointId> list_checkpoints(Bucket& bucket);

// Downloads into scratch files and checks every hash. Throws NotFound or Corrupt.
Snapshot read_checkpoint(Bucket& bucket, CheckpointId id, bool with_state = true);

// The newest checkpoint in any of these buckets that can be read, with a warning for each newer one that cannot.
// Nothing if there is none at all. Throws Corrupt if there are only damaged ones.
std::optional<Snapshot> read_newest_checkpoint(const std::vector<std::shared_ptr<Bucket>>& buckets,
                                               bool with_state = true);

// Keeps `newest` and the `keep` - 1 before it, or every one if `keep` is 0. The files of unfinished checkpoints before
// `newest` go in either case.
void prune_checkpoints(Bucket& bucket, CheckpointId newest, std::size_t keep);

}  // namespace noria::resume
