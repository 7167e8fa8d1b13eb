#include "noria/resume/checkpoint_writer.h"

#include <spdlog/spdlog.h>

#include <atomic>
#include <mutex>

#include "noria/resume/results.h"
#include "noria/resume/retention.h"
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

  State(std::shared_ptr<Lease> lease, CheckpointOptions options, const Snapshot* resumed)
      : lease(std::move(lease)),
        options(std::move(options)),
        retention(resumed),
        uploader("uploading a checkpoint", kPatience,
                 [this](const Request& job) { warn_on_failure(job.progress.step, [&] { upload(job); }); }),
        copier("copying a checkpoint", kPatience, [this](const Request& request) {
          warn_on_failure(request.progress.step, [&] {
            drop_waiting();
            const std::optional<Request> copied = copy(request);
            uploader.push(copied.value_or(request));
            if (!copied) uploader.wait_idle();
          });
        }) {}

  void drop_waiting() {
    uploader.take_back([](const Request&) { return true; });
  }

  static std::optional<Request> copy(const Request& request) {
    try {
      return Request{request.progress, [file = spool(request.state)](const ByteSink& sink) { sink(file.bytes); }};
    } catch (const NoScratchSpace& error) {
      spdlog::warn("training waits for the checkpoint's upload: {}", error.what());
      return std::nullopt;
    }
  }

  CheckpointId write(Bucket& bucket, LogUploader& uploaded, const Request& request) {
    const CheckpointId id{lease->generation(), request.progress.step, ++uploads};
    Progress progress = request.progress;
    progress.protected_checkpoints = protected_before(progress);
    Logs tails;
    for (const std::filesystem::path& log : options.logs) {
      if (std::filesystem::exists(log)) tails[log.filename()] = uploaded.upload(bucket, log);
    }
    write_checkpoint(bucket, id, progress, request.state, tails);
    return id;
  }

  std::vector<CheckpointId> protected_before(const Progress& progress) const {
    const std::lock_guard lock(retention_mutex);
    return progress.sound_step ? retention.protect(*progress.sound_step) : std::vector<CheckpointId>();
  }

  void upload(const Request& request) {
    lease->check();
    const CheckpointId id = write(*lease->bucket(), logs, request);
    saved_step = id.step;
    const std::vector<CheckpointId> earlier = protected_before(request.progress);
    {
      const std::lock_guard lock(retention_mutex);
      retention.add(id);
    }
    try {
      prune(id, {earlier.begin(), earlier.end()});
    } catch (const Error& error) {
      spdlog::warn("older checkpoints stay for now: {}", error.what());
    }
  }

  void prune(CheckpointId newest, std::set<CheckpointId> kept) {
    Bucket& bucket = *lease->bucket();
    // Otherwise one damaged upload would leave the run with no checkpoint.
    if (options.save_total_limit == 1) read_checkpoint(lease->bucket(), newest);
    if (const std::optional<CheckpointId> resumed = retention.resumed()) kept.insert(*resumed);
    for (const Result& result : list_results(bucket)) {
      if (!result.reward) continue;
      std::vector<CheckpointId> ids = list_checkpoints(bucket);
      std::erase_if(ids, [&](CheckpointId id) { return id.step != result.step || id.generation > result.generation; });
      if (!ids.empty()) kept.insert(ids.back());
    }
    // A successor may be reading the older ones.
    lease->check();
    const std::vector<CheckpointId> remaining = prune_checkpoints(bucket, newest, options.save_total_limit, kept);
    const std::lock_guard lock(retention_mutex);
    retention.keep_only(remaining);
  }

  bool bucket_is_silent() const {
    try {
      lease->check_within(options.suspicious_silence);
      return false;
    } catch (const Retryable&) {
      return true;
    }
  }

  const std::shared_ptr<Lease> lease;
  const CheckpointOptions options;
  std::atomic<std::int64_t> uploads = 0;
  std::atomic<std::int64_t> saved_step = -1;
  // The fallback may be written during an upload.
  mutable std::mutex retention_mutex;
  Retention retention;
  LogUploader logs;
  Worker<Request> uploader;
  Worker<Request> copier;
};

CheckpointWriter::CheckpointWriter(std::shared_ptr<Lease> lease, CheckpointOptions options, const Snapshot* resumed)
    : state_(std::make_unique<State>(std::move(lease), std::move(options), resumed)) {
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
  if (saved_step() == progress.step) return state_->uploader.wait_idle();
  const State::Request request{progress, state};
  std::optional<State::Request> job;
  const auto copied = [&]() -> const State::Request& {
    return job ? *job : job.emplace(State::copy(request).value_or(request));
  };
  bool is_in_fallback = false;
  const auto write_fallback = [&] {
    LogUploader logs;
    if (!is_in_fallback) state_->write(fallback, logs, copied());
    is_in_fallback = true;
  };
  try {
    if (state_->bucket_is_silent()) {
      warn_on_failure(progress.step, write_fallback);
      state_->lease->check();
    }
    state_->uploader.wait_idle();
    if (saved_step() != progress.step) state_->upload(copied());
  } catch (const std::exception& error) {
    if (dynamic_cast<const Retryable*>(&error) != nullptr) state_->lease->give_up();
    if (state_->lease->lost()) throw;
    write_fallback();
    throw Error("the checkpoint of step {} is only in {}, where --resume will find it: {}", progress.step,
                fallback.url(), error.what());
  }
}

std::int64_t CheckpointWriter::saved_step() const { return state_->saved_step; }

}  // namespace noria::resume
