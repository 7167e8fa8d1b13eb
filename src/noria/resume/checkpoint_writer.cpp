#include "noria/resume/checkpoint_writer.h"

#include <spdlog/spdlog.h>

#include <atomic>

#include "noria/base/files.h"
#include "noria/sync/worker.h"

namespace noria::resume {
namespace {

// A bucket has deadlines of its own, and a large model over a slow link can take hours.
constexpr std::chrono::hours kPatience{24};

template <class Work>
void warn_on_failure(std::int64_t step, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    spdlog::warn("the checkpoint of step {} is not saved: {}", step, error.what());
  }
}

}  // namespace

struct CheckpointWriter::State {
  struct Request {
    Progress progress;
    ByteSource state;
  };

  State(std::shared_ptr<Lease> lease, CheckpointOptions options)
      : lease(std::move(lease)),
        options(std::move(options)),
        uploader("uploading a checkpoint", kPatience,
                 [this](const Snapshot& job) { warn_on_failure(job.progress.step, [&] { upload(job); }); }),
        copier("copying a checkpoint", kPatience, [this](const Request& request) {
          warn_on_failure(request.progress.step, [&] {
            drop_waiting();
            uploader.push(copy(request));
          });
        }) {}

  void drop_waiting() {
    uploader.take_back([](const Snapshot&) { return true; });
  }

  Snapshot copy(const Request& request) const {
    Snapshot snapshot{request.progress, {{kStateFile, spool(request.state)}}};
    for (const std::filesystem::path& log : options.logs) {
      if (!std::filesystem::exists(log)) continue;
      snapshot.files[log.filename()] = spool([&](const ByteSink& sink) { read_file(log, sink); });
    }
    return snapshot;
  }

  CheckpointId next_id(const Snapshot& snapshot) { return {lease->generation(), snapshot.progress.step, ++uploads}; }

  void upload(const Snapshot& snapshot) {
    Bucket& bucket = *lease->bucket();
    const CheckpointId id = next_id(snapshot);
    lease->check();
    write_checkpoint(bucket, id, snapshot);
    saved_step = id.step;
    try {
      // Otherwise one damaged upload would leave the run with no checkpoint.
      if (options.save_total_limit == 1) read_checkpoint(bucket, id);
      // A successor may be reading the older ones.
      lease->check();
      prune_checkpoints(bucket, id, options.save_total_limit);
    } catch (const Error& error) {
      spdlog::warn("older checkpoints stay for now: {}", error.what());
    }
  }

  const std::shared_ptr<Lease> lease;
  const CheckpointOptions options;
  std::int64_t uploads = 0;
  std::atomic<std::int64_t> saved_step = -1;
  Worker<Snapshot> uploader;
  Worker<Request> copier;
};

CheckpointWriter::CheckpointWriter(std::shared_ptr<Lease> lease, CheckpointOptions options)
    : state_(std::make_unique<State>(std::move(lease), std::move(options))) {
  if (state_->lease->generation() > 1) state_->lease->bucket()->discard_unfinished(kCheckpointFolder);
}

CheckpointWriter::~CheckpointWriter() = default;

bool CheckpointWriter::is_due(std::int64_t step) const {
  return state_->options.save_steps > 0 && step % state_->options.save_steps == 0;
}

void CheckpointWriter::start(Progress progress, ByteSource state) {
  state_->copier.push({std::move(progress), std::move(state)});
}

void CheckpointWriter::wait_for_copy() { state_->copier.wait_idle(); }

void CheckpointWriter::save(const Progress& progress, const ByteSource& state, Bucket& fallback) {
  wait_for_copy();
  state_->drop_waiting();
  state_->uploader.wait_idle();
  if (saved_step() == progress.step) return;
  const Snapshot snapshot = state_->copy({progress, state});
  try {
    state_->upload(snapshot);
  } catch (const std::exception& error) {
    if (state_->lease->lost()) throw;
    write_checkpoint(fallback, state_->next_id(snapshot), snapshot);
    throw Error("the checkpoint of step {} is only in {}, where --resume will find it: {}", progress.step,
                fallback.url(), error.what());
  }
}

std::int64_t CheckpointWriter::saved_step() const { return state_->saved_step; }

}  // namespace noria::resume
