#include "noria/sync/janitor.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "noria/base/error.h"
#include "noria/sync/objects.h"

namespace noria {
namespace {

// An audit reads an anchor and every delta since. It comes once no version has for several times the last gap, and
// then ever more rarely.
constexpr double kGapsBeforeAudit = 4;
constexpr Seconds kShortestAuditPause{30};
constexpr Seconds kLongestAuditPause = std::chrono::hours(1);
// If reading is so much slower than writing, older deltas are left to the audit.
constexpr std::size_t kMaxWaitingDeltas = 16;

template <class Chore>
void attempt(const char* name, const Chore& chore) {
  try {
    chore();
  } catch (const std::exception& error) {
    spdlog::warn("{} is put off: {}", name, error.what());
  }
}

}  // namespace

Janitor::Janitor(std::shared_ptr<Bucket> bucket, const PublisherOptions& options, std::function<void()> on_damage)
    : bucket_(std::move(bucket)),
      options_(options),
      on_damage_(std::move(on_damage)),
      scheduler_(Scheduler::or_threads(options.scheduler)),
      pruner_(bucket_, options.keep_versions),
      newest_at_(scheduler_.now()),
      task_(scheduler_.add([this] { return step(); })) {}

void Janitor::add(Manifest manifest, Contents contents) {
  const std::lock_guard lock(mutex_);
  std::size_t deltas = 0;
  for (auto older = waiting_.rbegin(); older != waiting_.rend(); ++older) {
    const ManifestKind kind = older->manifest.kind;
    if (kind == ManifestKind::kAdapter || (kind == ManifestKind::kDelta && ++deltas >= kMaxWaitingDeltas)) {
      if (!older->manifest.layout) older->contents.reset();
    }
  }
  waiting_.push_back({std::move(manifest), std::move(contents)});
  ++unfinished_;
  task_->wake();
}

void Janitor::wait_idle() {
  std::unique_lock lock(mutex_);
  if (!scheduler_.wait(lock, changed_, options_.timeout, [&] { return unfinished_ == 0; })) {
    throw Error("timed out after {} s while reading back from {}", Seconds(options_.timeout).count(), bucket_->url());
  }
}

Seconds Janitor::step() {
  std::unique_lock lock(mutex_);
  std::deque<Written> batch = std::exchange(waiting_, {});
  lock.unlock();
  const std::size_t count = batch.size();
  for (const Written& written : std::exchange(doubtful_, {})) attempt("reading back", [&] { read_back(written); });
  for (; !batch.empty(); batch.pop_front()) attempt("reading back", [&] { look_after(batch.front()); });
  if (count > 0) {
    attempt("pruning", [&] { pruner_.prune(); });
  } else if (scheduler_.now() >= audit_at_) {
    attempt("checking the newest version", [&] { audit(); });
    audit_pause_ = std::max(audit_pause_, std::min(2 * audit_pause_, kLongestAuditPause));
    audit_at_ = scheduler_.now() + audit_pause_;
  }
  lock.lock();
  unfinished_ -= count;
  changed_.notify_all();
  return audit_at_;
}

void Janitor::look_after(const Written& written) {
  const Manifest& manifest = written.manifest;
  pruner_.add(manifest);
  if (!newest_ || manifest.id.version > newest_->manifest.id.version) {
    const bool is_large =
        !manifest.layout && (manifest.kind == ManifestKind::kDelta || manifest.kind == ManifestKind::kAnchor);
    newest_ = {manifest, is_large ? std::nullopt : written.contents};
    const Seconds now = scheduler_.now();
    audit_pause_ = std::max(kShortestAuditPause, kGapsBeforeAudit * (now - std::exchange(newest_at_, now)));
    audit_at_ = now + audit_pause_;
  }
  // A damaged anchor waits for the audit, or a bucket that damages everything would get one anchor after another.
  if (!read_back(written) && manifest.kind == ManifestKind::kDelta && on_damage_) on_damage_();
}

// Returns false if it stays damaged.
bool Janitor::read_back(const Written& written) {
  const Manifest& manifest = written.manifest;
  if (!written.contents || manifest.id.version < pruner_.pruned_below()) return true;
  if (manifest.layout) doubtful_.push_back(written);
  if (!mend(written)) return false;
  if (manifest.layout) doubtful_.pop_back();
  if (manifest.kind == ManifestKind::kAnchor) pruner_.vouch_for(manifest);
  return true;
}

void Janitor::audit() {
  // A publisher may sit idle long after its run has been deleted, and must not bring it back.
  if (!holds(*bucket_, kRunKey, bytes_of(serialize_claim(options_.run_id)))) return;
  if (newest_->contents) {
    mend(*newest_);
  } else if (on_damage_ && newest_->manifest.id.weights_hash && !is_reachable(newest_->manifest.id)) {
    on_damage_();
  }
}

// In a sharded run, each rank looks after its own part.
bool Janitor::mend(const Written& written) {
  const Manifest& manifest = written.manifest;
  const auto mend_object = [&](const ObjectRef& object) {
    const auto content = written.contents->find(object.file);
    return content == written.contents->end() ||
           noria::mend(*bucket_, manifest.key_of(object), content->second.bytes, options_.check_ownership);
  };
  return std::ranges::all_of(manifest.objects, mend_object) &&
         noria::mend(*bucket_, manifest.key(), bytes_of(manifest.serialize()), options_.check_ownership);
}

// Fetches what a newcomer would.
bool Janitor::is_reachable(VersionId id) {
  Catalog catalog(bucket_);
  catalog.refresh();
  try {
    for (;;) {
      const Manifest& manifest = catalog.read(manifest_key(id.version, catalog.lists(manifest_key(id.version, true))));
      if (manifest.id != id) throw Corrupt("{} does not describe {}", url_of(*bucket_, manifest.key()), id.name);
      for (const ObjectRef& object : manifest.objects) fetch_object(*bucket_, manifest, object, [](Bytes) {});
      if (manifest.kind != ManifestKind::kDelta) return true;
      id = *manifest.parent;
    }
  } catch (const Retryable&) {
    throw;
  } catch (const Error& error) {
    spdlog::warn("the newest version cannot be rebuilt, so an anchor follows: {}", error.what());
    return false;
  }
}

}  // namespace noria
