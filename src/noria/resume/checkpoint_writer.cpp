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
    std::optional<HeldParts> parts{};
    // Otherwise it reads the trainer's own tensors.
    bool is_copy = false;
  };

  State(std::shared_ptr<Lease> lease, CheckpointOptions options, const Snapshot* resumed, PartSource parts)
      : lease(std::move(lease)),
        options(std::move(options)),
        copy_parts(std::move(parts)),
        retention(resumed),
        uploader("uploading a checkpoint", kPatience,
                 [this](const Request& job) { warn_on_failure(job.progress.step, [&] { upload(job); }); }),
        copier("copying a checkpoint", kPatience, [this](const Request& request) {
          warn_on_failure(request.progress.step, [&] {
            drop_waiting();
            const Request job = copy(request);
            uploader.push(job);
            if (!job.is_copy) uploader.wait_idle();
          });
        }) {}

  void drop_waiting() {
    uploader.take_back([](const Request&) { return true; });
  }

  Request copy(Request request) const {
    if (copy_parts) {
      request.is_copy = request.parts.emplace(copy_parts()).is_copy;
      return request;
    }
    try {
      request.state = [file = spool(request.state)](const ByteSink& sink) { sink(file.bytes); };
      request.is_copy = true;
    } catch (const NoScratchSpace& error) {
      spdlog::warn("training waits for the checkpoint's upload: {}", error.what());
    }
    return request;
  }

  CheckpointId write(Bucket& bucket, LogUploader& uploaded, const Request& request) {
    const CheckpointId id{lease->generation(), request.progress.step, ++uploads};
    Progress progress = request.progress;
    progress.protected_checkpoints = protected_before(progress);
    Logs tails;
    for (const std::filesystem::path& log : options.logs) {
      if (std::filesystem::exists(log)) tails[log.filename()] = uploaded.upload(bucket, log);
    }
    if (request.parts) {
      const auto upload = [&](const std::string& folder) { return request.parts->upload(folder, keeps_only_one()); };
      write_sharded_checkpoint(bucket, id, progress, upload, tails);
    } else {
      write_checkpoint(bucket, id, progress, request.state, tails);
    }
    return id;
  }

  // It is then read back, or one damaged upload would leave the run with no checkpoint.
  bool keeps_only_one() const { return options.save_total_limit == 1; }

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
    if (keeps_only_one()) {
      const Snapshot stored = read_checkpoint(lease->bucket(), newest, false);
      if (!copy_parts) stored.verify_state();
    }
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
  const PartSource copy_parts;
  std::atomic<std::int64_t> uploads = 0;
  std::atomic<std::int64_t> saved_step = -1;
  // The fallback may be written during an upload.
  mutable std::mutex retention_mutex;
  Retention retention;
  LogUploader logs;
  Worker<Request> uploader;
  Worker<Request> copier;
};

CheckpointWriter::CheckpointWriter(std::shared_ptr<Lease> lease, CheckpointOptions options, const Snapshot* resumed,
                                   PartSource parts)
    : state_(std::make_unique<State>(std::move(lease), std::move(options), resumed, std::move(parts))) {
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
  const auto copied = [&]() -> const State::Request& { return job ? *job : job.emplace(state_->copy(request)); };
  bool is_in_fallback = false;
  const auto write_fallback = [&] {
    if (is_in_fallback) return;
    LogUploader logs;
    // The other ranks cannot reach this machine's folder.
    State::Request whole = copied();
    whole.parts.reset();
    state_->write(fallback, logs, whole);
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
