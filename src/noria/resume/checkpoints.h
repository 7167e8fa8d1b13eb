#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "noria/base/mapping.h"
#include "noria/resume/log_segments.h"
#include "noria/resume/prompt_ledger.h"
#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"

// Checkpoints in a bucket, as docs/resume.md specifies them: files first, and then a record that names them.
namespace noria::resume {

inline constexpr const char* kCheckpointFolder = "checkpoints";
// The trainer's tensors, unless they are stored in parts.
inline constexpr const char* kStateFile = "state.safetensors";

// A later trainer's checkpoint is newer whatever its step, because its history has replaced the earlier one's.
struct CheckpointId {
  std::int64_t generation = 0;
  std::int64_t step = 0;
  // Counts the trainer's uploads, so that a second try at one step has keys of its own.
  std::int64_t serial = 0;

  std::string name() const;
  // That of its files.
  std::string folder() const;
  auto operator<=>(const CheckpointId&) const = default;
};

struct Progress {
  std::int64_t step = 0;
  // The trainer's newest version at that step.
  Version version = 0;
  double elapsed_s = 0;
  PromptLedger prompts{};
  // The highest smoothed reward so far, and the last step whose weights have sampled about as well.
  std::optional<double> peak_reward{};
  std::optional<std::int64_t> sound_step{};
  // The earlier ones that Retention kept when this one was written.
  std::vector<CheckpointId> protected_checkpoints{};
  bool operator==(const Progress&) const = default;
};

// By file name.
using Logs = std::map<std::string, LogUploader::Tail>;

struct Snapshot {
  CheckpointId id;
  Progress progress;
  // The whole state, if it has been asked for and no PartLoader has taken it.
  Mapping<Bytes> state;
  // kStateFile, or each rank's part in order.
  std::vector<ObjectRef> state_files;
  Logs logs;
  // It has the logs' segments.
  std::shared_ptr<Bucket> bucket;

  // The whole of one log. Throws as read_log_segments() does, once it has streamed all that comes after the damage.
  void read_log(const std::string& file, const ByteSink& sink) const;
  // Checks the state's hashes, and keeps nothing. Throws NotFound or Corrupt.
  void verify_state() const;
};

// Stores the state's files under this folder.
using StateUpload = std::function<std::vector<ObjectRef>(const std::string& folder)>;
// Takes a state that is stored in parts straight from the bucket. Throws NotFound or Corrupt.
using PartLoader = std::function<void(const Snapshot&)>;

// The logs' segments must be in the bucket.
void write_checkpoint(Bucket& bucket, CheckpointId id, const Progress& progress, const ByteSource& state,
                      const Logs& logs);
void write_sharded_checkpoint(Bucket& bucket, CheckpointId id, const Progress& progress, const StateUpload& parts,
                              const Logs& logs);

// The finished ones, oldest first.
std::vector<CheckpointId> list_checkpoints(Bucket& bucket);

// Downloads the state into a scratch file, and checks every hash. Throws NotFound or Corrupt.
Snapshot read_checkpoint(const std::shared_ptr<Bucket>& bucket, CheckpointId id, bool with_state = true,
                         const PartLoader& load_parts = {});

// The newest checkpoint in any of these buckets that can be read, with a warning for each newer one that cannot.
// With `step`, only that step's count. Nothing if there is none at all. Throws Corrupt if there are only damaged ones.
std::optional<Snapshot> read_newest_checkpoint(const std::vector<std::shared_ptr<Bucket>>& buckets,
                                               bool with_state = true, std::optional<std::int64_t> step = std::nullopt,
                                               const PartLoader& load_parts = {});

// Keeps `newest` and the `keep` - 1 before it, or every one if `keep` is 0, and those in `also`. The files of
// unfinished checkpoints before `newest` go in either case. Returns the finished ones that stay.
std::vector<CheckpointId> prune_checkpoints(Bucket& bucket, CheckpointId newest, std::size_t keep,
                                            const std::set<CheckpointId>& also);

}  // namespace noria::resume
