#include "noria/resume/lease.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <thread>

#include "noria/base/random_id.h"
#include "noria/resume/results.h"
#include "noria/store/mounts.h"
#include "noria/store/retries.h"
#include "noria/sync/catalog.h"
#include "noria/sync/objects.h"
#include "noria/sync/record.h"

namespace noria::resume {
namespace {

constexpr const char* kLeaseFolder = "trainers";

struct Holder {
  std::int64_t generation = 0;
  std::string run_id;
  std::map<std::string, std::string> identity;
  // The highest that the run has had.
  int max_staleness = 0;
  std::map<std::string, std::string> settings;
};

std::string key_of(std::int64_t generation) { return fmt::format("{}/{:06}.json", kLeaseFolder, generation); }

std::optional<std::string> fetch_if_there(Bucket& bucket, const std::string& key) {
  try {
    return fetch_record(bucket, key);
  } catch (const NotFound&) {
    return std::nullopt;
  }
}

std::int64_t newest_generation(Bucket& bucket) {
  std::int64_t newest = 0;
  for (const std::string& key : bucket.list(kLeaseFolder)) {
    std::int64_t generation = 0;
    std::from_chars(key.data() + key.find('/') + 1, key.data() + key.size(), generation);
    if (key == key_of(generation)) newest = std::max(newest, generation);
  }
  // A mount's listing may lag.
  while (fetch_if_there(bucket, key_of(newest + 1))) ++newest;
  return newest;
}

Holder read_holder(Bucket& bucket, std::int64_t generation) {
  const std::string key = key_of(generation);
  return record::parse(fetch_record(bucket, key), url_of(bucket, key), [&](const record::json& fields) {
    return Holder{generation, fields.at("run_id").get<std::string>(),
                  fields.at("identity").get<std::map<std::string, std::string>>(),
                  static_cast<int>(record::read_count(fields, "max_staleness", INT32_MAX)),
                  fields.value("settings", std::map<std::string, std::string>())};
  });
}

// The trainer whose place the request would take, if there is one.
std::optional<Holder> predecessor(Bucket& bucket, const LeaseRequest& request) {
  const std::int64_t generation = newest_generation(bucket);
  if (generation == 0) {
    if (const std::optional<std::string> claim = fetch_if_there(bucket, kRunKey)) {
      throw BadInput("the bucket {} already holds run {}, whose trainer kept no checkpoints there; choose an empty one",
                     bucket.url(), parse_claim(*claim, url_of(bucket, kRunKey)));
    }
    if (request.run_id.empty()) return std::nullopt;
    throw BadInput("the bucket {} is empty, but output_dir holds run {}; give that run's bucket", bucket.url(),
                   request.run_id);
  }
  Holder holder = read_holder(bucket, generation);
  if (!request.resume) {
    throw BadInput("the bucket {} already holds run {}; continue it with --resume, or choose an empty one",
                   bucket.url(), holder.run_id);
  }
  if (!request.run_id.empty() && request.run_id != holder.run_id) {
    throw BadInput("the bucket {} holds run {}, but output_dir holds run {}; choose another output_dir", bucket.url(),
                   holder.run_id, request.run_id);
  }
  for (const auto& [name, value] : request.identity) {
    const auto recorded = holder.identity.find(name);
    if (recorded == holder.identity.end() || recorded->second == value || request.may_change.contains(name)) continue;
    throw BadInput("cannot resume the run in {} with another {}: it had {}, and this has {}", bucket.url(), name,
                   recorded->second, value);
  }
  return holder;
}

}  // namespace

void Lease::check_request(Bucket& bucket, const LeaseRequest& request) { predecessor(bucket, request); }

std::optional<std::map<std::string, std::string>> Lease::settings_of(Bucket& bucket) {
  const std::int64_t generation = newest_generation(bucket);
  return generation == 0 ? std::nullopt : std::optional(read_holder(bucket, generation).settings);
}

Lease::Lease(const std::shared_ptr<Bucket>& bucket, const LeaseRequest& request)
    : bucket_(stoppable(bucket, stop_.get_token())) {
  const Seconds lag = store::mount_lag(bucket_->url());
  const std::optional<Holder> before = predecessor(*bucket_, request);
  run_id_ = before ? before->run_id : random_id();
  generation_ = before ? before->generation + 1 : 1;
  const int staleness = std::max(request.max_staleness, before ? before->max_staleness : 0);
  // The tag tells this write, repeated after its acknowledgement was lost, from a rival's.
  record_ = record::serialize({{"run_id", run_id_},
                               {"identity", request.identity},
                               {"settings", before && !before->settings.empty() ? before->settings : request.settings},
                               {"max_staleness", staleness},
                               {"tag", random_id()}});
  const std::string key = key_of(generation_);
  if (!bucket_->put(key, source_of(bytes_of(record_))) && fetch_record(*bucket_, key) != record_) {
    throw Error("another trainer has just started on {}", bucket_->url());
  }
  if (lag > Seconds(0)) {
    // Another trainer may write until it sees this record, and its last write is seen here as much later again.
    spdlog::warn(
        "waiting {:g} s for other machines to see this trainer through the mount at {}; a bucket's URL "
        "needs no wait",
        2 * lag.count(), bucket_->url());
    request.pause ? request.pause(2 * lag) : std::this_thread::sleep_for(2 * lag);
    check();
  }
  if (!before) return;

  // A predecessor checks before each manifest, so at most one more can land. It needs samples from a served version,
  // which keeps it within `lead` versions of the bucket's newest. As many again make that one too stale. Its very first
  // version needs no samples and lies its own gap ahead, so each trainer's gap is larger than the last one's.
  const Version lead = Version{staleness} + 1;
  Catalog catalog(bucket_);
  catalog.refresh();
  if (!catalog.newest()) return;
  const auto newest = [&] { return catalog.newest().value_or(0); };
  // A mount's listing may lag.
  for (Version version = newest() + 1; version <= newest() + lead; ++version) catalog.discover(version);
  first_version_ = newest() + 2 * lead * before->generation;
}

void Lease::check() { check_at(*bucket_); }

void Lease::check_within(Seconds patience) {
  std::stop_source deadline;
  const std::jthread timer([&](const std::stop_token& done) {
    if (store::pause(patience, done)) deadline.request_stop();
  });
  try {
    check_at(*stoppable(bucket_, deadline.get_token()));
  } catch (const Error& error) {
    if (lost_ || !deadline.stop_requested()) throw;
    throw Retryable("no answer within {:g} s: {}", patience.count(), error.what());
  }
}

void Lease::check_at(Bucket& bucket) {
  // Without a conditional create, two trainers can both write one record. The later write has the run.
  if (!was_read_back_ && fetch_if_there(bucket, key_of(generation_)).value_or(record_) != record_) lost_ = true;
  was_read_back_ = true;
  if (!lost_ && fetch_if_there(bucket, key_of(generation_ + 1))) lost_ = true;
  if (lost_) throw Error("another trainer has taken over the run in {}", bucket_->url());
}

bool Lease::discard_run() {
  if (generation_ > 1 || lost_ || fetch_if_there(*bucket_, key_of(2))) return false;
  for (const char* folder : {kManifestFolder, kObjectFolder}) {
    for (const std::string& key : bucket_->list(folder)) {
      if (version_of_key(key)) bucket_->remove(key);
    }
  }
  for (const Result& result : list_results(*bucket_)) remove_result(*bucket_, result);
  bucket_->remove(kRunKey);
  bucket_->remove(key_of(1));
  return true;
}

}  // namespace noria::resume
