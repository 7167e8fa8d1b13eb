#include "noria/sync/follower.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "noria/base/error.h"
#include "noria/sync/catalog.h"
#include "noria/sync/chain.h"
#include "noria/sync/objects.h"

namespace noria {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::duration kLongestBackoff = std::chrono::seconds(1);

}  // namespace

struct Follower::State {
  State(std::shared_ptr<Bucket> bucket, FollowerTarget target, FollowerOptions options)
      : target(std::move(target)),
        poll_interval(options.poll_interval.value_or(std::chrono::milliseconds(20))),
        catalog(std::move(bucket)),
        thread([this](const std::stop_token& stop) { follow(stop); }) {}

  void follow(const std::stop_token& stop) {
    Clock::duration backoff = poll_interval;
    Clock::time_point retry_at;
    bool behind = false;
    while (!stop.stop_requested()) {
      const Clock::time_point start = Clock::now();
      std::string problem;
      bool tried = true;
      bool incompatible = false;
      try {
        tried = catalog.refresh() || (behind && start >= retry_at);
        if (tried) problem = advance();
      } catch (const std::exception& error) {
        problem = error.what();
        incompatible = dynamic_cast<const BadInput*>(&error) != nullptr;
      }
      if (tried) {
        behind = !problem.empty();
        if (!stop.stop_requested()) report(problem, incompatible);
        // A large object that stays broken must not keep the link and the cores busy.
        backoff = behind ? std::min(2 * backoff, kLongestBackoff) : Clock::duration(poll_interval);
        retry_at = Clock::now() + std::max(backoff, 4 * (Clock::now() - start));
      }
      std::unique_lock lock(mutex);
      wake.wait_for(lock, stop, poll_interval, [&] { return nudged; });
      if (std::exchange(nudged, false)) retry_at = {};
    }
  }

  // Moves to the newest version that can be had. Returns why that is not the newest one listed.
  std::string advance() {
    {
      const std::lock_guard lock(mutex);
      status.newest = catalog.newest().value_or(0);
    }
    std::string problem;
    ChainReader chain(catalog, [this](const std::string& model) {
      if (target.base_folder.empty()) throw BadInput("these weights are not those of the base model, {}", model);
      return target.base_folder;
    });
    for (auto key = catalog.keys().rbegin(); key != catalog.keys().rend(); ++key) {
      try {
        const Manifest& manifest = catalog.read(*key);
        if (manifest.id.version <= current) break;
        manifest.id.weights_hash ? take_weights(manifest.id, chain) : take_adapter(manifest);
        break;
      } catch (const NotFound& error) {
        if (problem.empty()) problem = error.what();
      } catch (const Corrupt& error) {
        if (problem.empty()) problem = error.what();
      }
    }
    return problem;
  }

  void take_adapter(const Manifest& manifest) {
    if (!target.on_adapter) throw BadInput("the run in {} has adapters, not full weights", catalog.bucket().url());
    if (manifest.kind == ManifestKind::kAdapter) {
      target.on_adapter({manifest.id.name, manifest.id.version, fetch_files(catalog.bucket(), manifest)});
    }
    arrive_at(manifest.id);
  }

  void take_weights(const VersionId& id, ChainReader& chain) {
    if (!target.on_weights) throw BadInput("the run in {} has full weights, not adapters", catalog.bucket().url());
    if (!live_hash) live_hash = live.hash();
    const Route route = chain.fetch(id, {{*live_hash, live.bytes()}});
    WeightUpdate update{id.name, id.version, *id.weights_hash, route.bytes, {}};
    if (route.start || !route.deltas.empty()) {
      // If staging fails, the live weights themselves may be at fault, so the next attempt hashes them again.
      const Hash before = *std::exchange(live_hash, std::nullopt);
      update.patch = Patch::stage(live, route.start ? route.start->weights : live, route.deltas, update.weights_hash);
      live_hash = before;
    }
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

  void report(const std::string& problem, bool incompatible) {
    const std::lock_guard lock(mutex);
    if (!problem.empty()) {
      ++status.failures;
      if (problem != status.error) spdlog::warn("staying on version {}: {}", status.version, problem);
    }
    status.error = problem;
    status.incompatible = incompatible;
  }

  const FollowerTarget target;
  const std::chrono::milliseconds poll_interval;
  const LiveWeights live{target.weights};
  std::optional<Hash> live_hash;
  Catalog catalog;
  Version current = -1;

  std::mutex mutex;
  std::condition_variable_any wake;
  FollowerStatus status;
  bool nudged = false;
  std::jthread thread;
};

Follower::Follower(std::shared_ptr<Bucket> bucket, FollowerTarget target, FollowerOptions options)
    : state_(std::make_unique<State>(std::move(bucket), std::move(target), options)) {}

Follower::~Follower() = default;

FollowerStatus Follower::status() const {
  const std::lock_guard lock(state_->mutex);
  return state_->status;
}

void Follower::nudge(Version) { nudge(); }

void Follower::nudge() {
  const std::lock_guard lock(state_->mutex);
  state_->nudged = true;
  state_->wake.notify_all();
}

}  // namespace noria
