#include "noria/sync/part_collector.h"

#include "noria/base/error.h"
#include "noria/sync/objects.h"
#include "noria/weights/digest.h"

namespace noria {
namespace {

// The ranks finish at about the same time, so the first looks come fast, and later ones at the bucket's own pace.
constexpr Seconds kFirstReceiptPause{0.01};
constexpr Seconds kDone = -kNever;

Manifest fetch_receipt(Bucket& bucket, const Manifest& own, std::uint32_t rank) {
  const std::string key = own.receipt_key(rank);
  Manifest receipt = Manifest::parse(fetch_record(bucket, key), url_of(bucket, key));
  if (receipt.part != rank || receipt.receipt_key(rank) != key || receipt.layout != own.layout) {
    throw Corrupt("{} is another part's receipt", url_of(bucket, key));
  }
  return receipt;
}

}  // namespace

PartCollector::PartCollector(std::shared_ptr<Bucket> bucket, RunWriter& writer, std::uint32_t ranks,
                             std::optional<VersionId> head, std::shared_ptr<const Files> model_files,
                             const PublisherOptions& options)
    : bucket_(std::move(bucket)),
      writer_(writer),
      ranks_(ranks),
      model_files_(std::move(model_files)),
      timeout_(options.timeout),
      scheduler_(Scheduler::or_threads(options.scheduler)),
      head_(std::move(head)),
      task_(scheduler_.add([this] { return step(); })) {}

void PartCollector::add(Manifest receipt) {
  const std::lock_guard lock(mutex_);
  Pending& pending = lanes_[receipt.is_extra_anchor() ? 1 : 0].emplace_back();
  pending.receipts.resize(ranks_);
  pending.receipts[0] = std::move(receipt);
  task_->wake();
}

void PartCollector::wait_idle() {
  std::unique_lock lock(mutex_);
  const auto is_idle = [&] { return failure_ || (lanes_[0].empty() && lanes_[1].empty()); };
  // Twice, so that the task's own message comes first, which names the rank.
  if (!scheduler_.wait(lock, changed_, 2 * timeout_, is_idle)) {
    throw Error("timed out after {} s while waiting for the other ranks' parts", 2 * timeout_.count());
  }
  if (failure_) std::rethrow_exception(failure_);
}

void PartCollector::check_healthy() {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

Seconds PartCollector::step() {
  Seconds next = kNever;
  std::unique_lock lock(mutex_);
  for (std::deque<Pending>& lane : lanes_) {
    if (failure_ || lane.empty()) continue;
    Pending& pending = lane.front();
    lock.unlock();
    std::exception_ptr failure;
    Seconds again = kNever;
    try {
      again = advance(pending);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    if (again == kDone) lane.pop_front();
    next = std::min(next, std::max(again, scheduler_.now()));
  }
  changed_.notify_all();
  return next;
}

// Returns when to look again, or kDone.
Seconds PartCollector::advance(Pending& pending) {
  const Manifest& own = *pending.receipts[0];
  if (own.is_extra_anchor() && !parents_.contains(own.id.version)) return kNever;
  const bool is_first_look = !pending.since;
  if (is_first_look) pending.since = scheduler_.now();
  std::vector<std::uint32_t> missing;
  for (std::uint32_t rank = 1; rank < ranks_; ++rank) {
    if (!pending.receipts[rank]) missing.push_back(rank);
  }
  const auto fetch = [&](std::size_t i) {
    if (!pending.receipts[missing[i]]) pending.receipts[missing[i]] = fetch_receipt(*bucket_, own, missing[i]);
  };
  try {
    // The first one that is missing ends a look, so waiting costs one request each time.
    if (!is_first_look && !missing.empty()) fetch(0);
    side_by_side(*bucket_, missing.size(), fetch, true);
  } catch (const Retryable&) {
    throw;
  } catch (const Error& error) {
    const Seconds now = scheduler_.now(), waited = now - *pending.since;
    if (waited < timeout_) return now + std::min(kFirstReceiptPause + waited / 4, bucket_->poll_interval());
    const auto late =
        std::find(pending.receipts.begin(), pending.receipts.end(), std::nullopt) - pending.receipts.begin();
    throw Error("rank {} has not delivered its part of version {} in {} s: {}", late, own.id.version, timeout_.count(),
                error.what());
  }
  publish(pending);
  return kDone;
}

void PartCollector::publish(const Pending& pending) {
  Manifest manifest = *pending.receipts[0];
  manifest.part.reset();
  Digest digest(manifest.id.weights_hash.value());
  for (const std::optional<Manifest>& receipt : std::span(pending.receipts).subspan(1)) {
    digest += Digest(receipt->id.weights_hash.value());
    manifest.objects.insert(manifest.objects.end(), receipt->objects.begin(), receipt->objects.end());
    manifest.sections.insert(manifest.sections.end(), receipt->sections.begin(), receipt->sections.end());
  }
  manifest.id.weights_hash = digest.hash();
  const Version version = manifest.id.version;
  if (manifest.is_extra_anchor()) {
    manifest.parent = parents_.at(version);
    parents_.erase(parents_.begin(), parents_.upper_bound(version));
  } else {
    if (manifest.parent) manifest.parent = parents_[version] = head_.value();
    head_ = manifest.id;
  }
  Contents contents = manifest.kind == ManifestKind::kAnchor ? contents_of(model_files_) : Contents();
  writer_.write(std::move(manifest), std::move(contents));
}

}  // namespace noria
