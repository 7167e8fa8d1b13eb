#pragma once

#include <boost/describe/class.hpp>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "noria/resume/checkpoints.h"
#include "noria/resume/lease.h"
#include "noria/resume/state_parts.h"

namespace noria::resume {

struct CheckpointOptions {
  // Steps between checkpoints. 0 is none but those that are asked for.
  std::int64_t save_steps = 50;
  // The newest checkpoints that stay in the bucket, beside those of Retention and the best result's. 0 keeps all.
  std::size_t save_total_limit = 2;
  // Files that every checkpoint carries, as far as they are written by then. They may only grow.
  std::vector<std::filesystem::path> logs{};
  // A bucket that is silent for so long may be dead, and a scheduler allows a job little time after SIGTERM.
  Seconds suspicious_silence{5};
};
BOOST_DESCRIBE_STRUCT(CheckpointOptions, (), (save_steps, save_total_limit, logs))

// Copies the trainer's state to scratch files on one thread and uploads them on another, so that the trainer waits for
// neither. Without scratch space the first thread uploads, and the trainer waits. Call it from one thread at a time.
class CheckpointWriter {
 public:
  // With `parts` the trainer's ranks copy and upload the state, and a `state` below is read only for a fallback.
  CheckpointWriter(std::shared_ptr<Lease> lease, CheckpointOptions options, const Snapshot* resumed = nullptr,
                   PartSource parts = {});
  // Finishes the upload in progress and drops one that waits.
  ~CheckpointWriter();

  bool is_due(std::int64_t step) const;
  // Returns at once. What `state` reads must not change until wait_for_copy() has returned. A checkpoint that still
  // waits for the bucket gives way to this one. A failure is logged, since the next checkpoint may well succeed.
  void start(Progress progress, ByteSource state);
  void wait_for_copy();
  // Returns when this step's checkpoint is in the bucket. If that fails other than by a lost lease, the checkpoint is
  // written to `fallback` before the failure is thrown. That comes first if the bucket is silent. One that has run out
  // of patience is given up, for every user of the lease.
  void save(const Progress& progress, const ByteSource& state, Bucket& fallback);
  // The step of the last checkpoint that this object has finished, or -1.
  std::int64_t saved_step() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria::resume
