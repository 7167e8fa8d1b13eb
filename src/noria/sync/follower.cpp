#include "noria/sync/follower.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "noria/base/error.h"
#include "noria/sync/catalog.h"
#include "noria/sync/chain.h"
#include "noria/sync/objects.h"
#include "noria/sync/scheduler.h"

namespace noria {
namespace {

// Looks between full listings, which drop pruned versions from the catalog.
constexpr int kPartialLooks = 64;
// A mount may show a version this long after its nudge. Until then it is asked for by name.
constexpr Seconds kNudgeLifetime{60};
constexpr Seconds kFirstProbePause{0.05};
constexpr Seconds kLongestBackoff{1};

struct Problem {
  Problem() = default;
  explicit Problem(const std::exception& error)
      : text(error.what()),
        incompatible(dynamic_cast<const BadInput*>(&error) != nullptr),
        outage(dynamic_cast<const Retryable*>(&error) != nullptr) {}

  std::string text;
  bool incompatible = false;
  bool outage = false;
};

}  // namespace

struct Follower::State {
  State(std::shared_ptr<Bucket> source, FollowerTarget target, FollowerOptions options)
      : target(std::move(target)),
        options(options),
        scheduler(Scheduler::or_threads(options.scheduler)),
        source(std::move(source)),
        bucket(stoppable(this->source, stop.get_token())),
        catalog(bucket),
        task(scheduler.add([this] { return step(); })) {}
  ~State() { stop.request_stop(); }

  Seconds poll_interval() const {
    return options.poll_interval ? Seconds(*options.poll_interval) : bucket->poll_interval();
  }

  Seconds step() {
    const Seconds start = scheduler.now();
    take_nudges(start);
    std::optional<Problem> outcome;
    try {
      if (std::exchange(start_in_doubt, false) && start_was_replaced()) return start_afresh();
      if (look(start) || (behind && start >= retry_at)) outcome = advance();
      // What is missing may have been pruned, and an anchor may have appeared among older versions.
      if (outcome && !outcome->text.empty() && partial_looks > 0 && list_all()) outcome = advance();
    } catch (const OtherRun& error) {
      outcome = Problem(error);
      // A run that ended before its first step gives its bucket to the next, and nothing of it has been served.
      if (current <= 0 && !std::exchange(changing_run, true)) return start_afresh();
    } catch (const std::exception& error) {
      outcome = Problem(error);
    }
    const Seconds now = scheduler.now();
    if (outcome) {
      behind = !outcome->text.empty();
      changing_run = changing_run && behind;
      if (!stop.stop_requested()) report(*outcome);
      backoff = behind ? std::min(std::max(2 * backoff, poll_interval()), kLongestBackoff) : Seconds(0);
      // A large object that stays broken must not keep the link and the cores busy. Time lost in an outage kept
      // neither.
      retry_at = now + std::max(backoff, outcome->outage ? Seconds(0) : 4 * (now - start));
    }
    if (poll_at <= start && (behind || partial_looks < kPartialLooks)) poll_at = now + poll_interval();
    if (expected && (*expected <= current || now > expected_since + kNudgeLifetime)) expected.reset();
    if (!expected || catalog.lists(manifest_key(*expected))) return poll_at;
    return std::min(poll_at, now + std::max(kFirstProbePause, (now - expected_since) / 2));
  }

  void take_nudges(Seconds now) {
    const std::lock_guard lock(mutex);
    const std::optional<Version> version = std::exchange(nudged_version, std::nullopt);
    start_in_doubt = version == 0 && current == 0;
    if (version > current) {
      expected = version;
      expected_since = now;
    }
    if (std::exchange(nudged, false) || version > current) poll_at = retry_at = now;
  }

  // Returns whether there is something new, by the fewest requests that can tell.
  bool look(Seconds now) {
    const bool is_level = current >= 0 && !behind;
    if (expected && is_level && catalog.discover(*expected)) {
      ++partial_looks;
      return true;
    }
    bool changed = false;
    if (now >= poll_at) changed = behind || ++partial_looks > kPartialLooks ? list_all() : catalog.look_for_newer();
    return (expected && !is_level && catalog.discover(*expected)) || changed;
  }

  bool list_all() {
    const bool changed = catalog.refresh(expected);
    partial_looks = 0;
    return changed;
  }

  // No listing shows that the next run has put its own version 0 under the same key.
  bool start_was_replaced() {
    Catalog fresh(bucket);
    if (!fresh.discover(0)) return false;
    const std::string name = fresh.read(manifest_key(0)).id.name;
    const std::lock_guard lock(mutex);
    return name != status.name;
  }

  Seconds start_afresh() {
    catalog = Catalog(bucket);
    live_hash.reset();
    current = -1;
    behind = true;
    return poll_at = retry_at = scheduler.now();
  }

  // Moves to the newest version that can be had. Returns why that is not the newest one listed.
  Problem advance() {
    const Version newest = catalog.newest().value_or(0);
    {
      const std::lock_guard lock(mutex);
      status.newest = newest;
    }
    Problem problem;
    const auto note = [&](const Error& error) {
      if (problem.text.empty()) problem = Problem(error);
    };
    ChainReader chain(catalog, local_base(target.base_folder), &selector);
    for (auto key = catalog.keys().rbegin(); key != catalog.keys().rend(); ++key) {
      const Manifest* manifest = nullptr;
      try {
        manifest = &catalog.read(*key);
        if (manifest->id.version <= current) break;
        manifest->id.weights_hash ? take_weights(*manifest, chain) : take_adapter(*manifest);
        break;
      } catch (const NotFound& error) {
        note(error);
      } catch (const Corrupt& error) {
        note(error);
      } catch (const OtherRun&) {
        throw;
      } catch (const BadInput& error) {
        // A manifest of an unknown format may be a damaged one, with a sound anchor beside it.
        if (manifest != nullptr) throw;
        note(error);
      }
      if (version_of_key(*key) <= current) break;
    }
    return current >= newest ? Problem() : problem;
  }

  void take_adapter(const Manifest& manifest) {
    if (!target.on_adapter) throw BadInput("the run in {} has adapters, not full weights", catalog.bucket().url());
    if (manifest.kind == ManifestKind::kAdapter) {
      target.on_adapter({manifest.id.name, manifest.id.version, fetch_files(catalog.bucket(), manifest)});
    }
    arrive_at(manifest.id);
  }

  void take_weights(const Manifest& manifest, ChainReader& chain) {
    if (!target.on_weights) throw BadInput("the run in {} has full weights, not adapters", catalog.bucket().url());
    const VersionId& id = manifest.id;
    const Holding holding{live};
    if (!live_hash && !manifest.layout) live_hash = live.hash();
    const Route route = chain.fetch(id, {{live_hash, live.bytes(), live_hash ? nullptr : &holding}});
    WeightUpdate update{id.name, id.version, *id.weights_hash, route.bytes, {}};
    // If staging fails, the live weights themselves may be at fault, so the next attempt hashes them again.
    const std::optional<Hash> before = std::exchange(live_hash, std::nullopt);
    update.patch = Patch::stage(route.replays_on(holding));
    live_hash = before;
    std::exception_ptr failure;
    try {
      target.on_weights(update);
    } catch (...) {
      failure = std::current_exception();
    }
    if (update.patch.committed()) {
      live_hash = id.weights_hash;
      arrive_at(id);
    }
    if (failure) std::rethrow_exception(failure);
    if (!update.patch.committed()) throw Error("version {} was staged but not committed", id.version);
  }

  void arrive_at(const VersionId& id) {
    current = id.version;
    const std::lock_guard lock(mutex);
    status.version = id.version;
    status.name = id.name;
    status.weights_hash = id.weights_hash;
  }

  void report(const Problem& problem) {
    const std::lock_guard lock(mutex);
    if (!problem.text.empty()) {
      ++status.failures;
      if (problem.text != status.error) spdlog::warn("staying on version {}: {}", status.version, problem.text);
    }
    status.error = problem.text;
    status.incompatible = problem.incompatible;
  }

  const FollowerTarget target;
  const FollowerOptions options;
  Scheduler& scheduler;
  std::stop_source stop;
  const std::shared_ptr<Bucket> source;
  const std::shared_ptr<Bucket> bucket;

  // The task's.
  const LiveWeights live{target.weights};
  std::optional<Hash> live_hash;
  Selector selector;
  Catalog catalog;
  Version current = -1;
  bool behind = false;
  bool changing_run = false;
  bool start_in_doubt = false;
  int partial_looks = 0;
  std::optional<Version> expected;
  Seconds expected_since{};
  Seconds poll_at = -kNever;
  Seconds retry_at{};
  Seconds backoff{};

  std::mutex mutex;
  FollowerStatus status;
  bool nudged = false;
  std::optional<Version> nudged_version;
  std::unique_ptr<Scheduler::Task> task;
};

Follower::Follower(std::shared_ptr<Bucket> bucket, FollowerTarget target, FollowerOptions options)
    : state_(std::make_unique<State>(std::move(bucket), std::move(target), options)) {
  state_->task->wake();
}

Follower::~Follower() = default;

FollowerStatus Follower::status() const {
  const std::lock_guard lock(state_->mutex);
  return state_->status;
}

void Follower::nudge(Version version) {
  const std::lock_guard lock(state_->mutex);
  if (version > kMaxVersion) return;
  state_->nudged_version = std::max(state_->nudged_version, std::optional(version));
  state_->task->wake();
}

void Follower::nudge() {
  const std::lock_guard lock(state_->mutex);
  state_->nudged = true;
  state_->task->wake();
}

}  // namespace noria
