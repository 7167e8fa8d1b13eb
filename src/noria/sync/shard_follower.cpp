#include "noria/sync/shard_follower.h"

#include <utility>

#include "noria/base/error.h"

namespace noria {
namespace {

// A listing also drops pruned versions from the catalog.
constexpr int kVersionsPerListing = 64;

}  // namespace

ShardFollower::ShardFollower(const std::shared_ptr<Bucket>& bucket, std::filesystem::path base_folder)
    : bucket_(stoppable(bucket, stop_.get_token())), base_folder_(std::move(base_folder)), catalog_(bucket_) {}

void ShardFollower::hold(const std::vector<MutableTensorView>& tensors, Boxes boxes) {
  staged_.reset();
  held_.reset();
  live_.emplace(tensors);
  boxes_ = std::move(boxes);
  selector_ = Selector(boxes_);
}

std::optional<Version> ShardFollower::newest() {
  catalog_.look_for_newer();
  return catalog_.newest();
}

const Manifest& ShardFollower::find(Version version) {
  if (version < 0 || version > kMaxVersion) throw BadInput("there can be no version {}", version);
  const std::string extra_key = manifest_key(version, true);
  catalog_.discover(version);
  const bool is_listed = catalog_.lists(manifest_key(version));
  const Manifest& manifest = catalog_.read(!is_listed && catalog_.lists(extra_key) ? extra_key : manifest_key(version));
  if (!manifest.layout) {
    throw BadInput(
        "version {} in {} is not sharded, so a part of it cannot be followed; give its publisher a serving_split",
        version, bucket_->url());
  }
  return manifest;
}

const ShardLayout& ShardFollower::layout_of(Version version) {
  const Hash hash = *find(version).layout;
  if (!layout_ || layout_->first != hash) layout_.emplace(hash, fetch_layout(*bucket_, hash));
  return layout_->second;
}

const ShardFollower::Staged& ShardFollower::stage(Version version) {
  if (!live_) throw Error("the follower holds no tensors");
  staged_.reset();
  // After a failure, the next try lists the bucket.
  int shortcuts = std::exchange(shortcuts_, 0);
  const auto is_next = [&](const Manifest& manifest) {
    return manifest.parent && manifest.parent->weights_hash == held_;
  };
  if (--shortcuts < 0 || !is_next(find(version))) {
    catalog_.refresh(version);
    shortcuts = kVersionsPerListing;
  }
  const Manifest& manifest = find(version);
  const Holding holding{*live_, &boxes_};
  const std::shared_ptr<const Selection> selection = selector_.select(*bucket_, manifest);
  // A split that does not fit is refused before anything large is fetched.
  holding.check_fits(selection->layout);
  if (!held_) std::ranges::for_each(selection->cells, [&](const auto& cell) { holding.tiles_of(cell); });

  ChainReader chain(catalog_, local_base(base_folder_), &selector_);
  const Route route = chain.fetch(manifest.id, {{held_, selection->layout.bytes(), held_ ? nullptr : &holding}});
  // If staging fails, the live weights themselves may be at fault, so the next attempt hashes them again.
  const std::optional<Hash> before = std::exchange(held_, std::nullopt);
  staged_ = {manifest.id, route.bytes, Patch::stage(route.replays_on(holding))};
  held_ = before;
  shortcuts_ = shortcuts;
  return *staged_;
}

const ShardFollower::Staged& ShardFollower::commit() {
  if (!staged_ || staged_->patch.committed()) throw Error("no version is staged");
  staged_->patch.commit();
  held_ = staged_->id.weights_hash;
  return *staged_;
}

}  // namespace noria
