#pragma once

#include <spdlog/spdlog.h>

#include <atomic>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/sync/catalog.h"
#include "noria/sync/publisher_options.h"
#include "support/temp_dir.h"
#include "support/throws.h"
#include "support/wait.h"

namespace noria::testing {

// A real bucket whose uploads can stall, fail, be cut or lose their acknowledgement, and whose reads are counted.
class FaultyBucket final : public Bucket {
 public:
  explicit FaultyBucket(const std::string& url) : real_(open_bucket(url)) {}

  std::string url() const override { return real_->url(); }
  bool put(const std::string& key, const ByteSource& content) override {
    if (stalls(key)) {
      ++stalled;
      eventually([&] { return !stalls(key); });
      --stalled;
    }
    if (full) throw Error("no space left");
    if (writes_to_cut > 0 && writes_to_cut.fetch_sub(1) > 0) return real_->put(key, source_of(bytes_of("cut")));
    return real_->put(key, content) && !loses_acknowledgements;
  }
  void get(const std::string& key, const ByteSink& sink) override {
    if (before_get) before_get();
    if (key.find("/anchor/model") != std::string::npos) ++anchors_fetched;
    if (key.find("/delta/") != std::string::npos) ++deltas_fetched;
    real_->get(key, sink);
  }
  std::vector<std::string> list(const std::string& folder) override { return list_after(folder, ""); }
  std::vector<std::string> list_after(const std::string& folder, const std::string& key) override {
    std::vector<std::string> keys = lists_nothing ? std::vector<std::string>() : real_->list_after(folder, key);
    ++(folder == kObjectFolder ? object_listings : listings);
    keys_listed += static_cast<int>(keys.size());
    return keys;
  }
  void remove(const std::string& key) override {
    if (stalls_removal) {
      ++stalled;
      eventually([&] { return !stalls_removal; });
      --stalled;
    }
    real_->remove(key);
  }
  void discard_unfinished(const std::string& folder) override { real_->discard_unfinished(folder); }
  std::size_t parallelism() const override { return requests_at_once; }

  // Uploads wait while their key contains this text.
  std::atomic<const char*> stall = nullptr;
  std::atomic<int> stalled = 0;
  std::atomic<bool> full = false;
  std::atomic<bool> loses_acknowledgements = false;
  std::atomic<int> anchors_fetched = 0;
  std::atomic<int> deltas_fetched = 0;
  std::atomic<bool> stalls_removal = false;
  std::atomic<int> writes_to_cut = 0;
  std::atomic<bool> lists_nothing = false;
  std::atomic<int> listings = 0;
  std::atomic<int> object_listings = 0;
  std::atomic<int> keys_listed = 0;
  std::size_t requests_at_once = 1;
  std::function<void()> before_get;

 private:
  bool stalls(const std::string& key) const {
    const char* const part = stall;
    return part != nullptr && key.find(part) != std::string::npos;
  }

  std::shared_ptr<Bucket> real_;
};

class BucketFixture : public ::testing::Test {
 protected:
  BucketFixture() {
    spdlog::set_level(spdlog::level::off);
    options.run_id = "run";
    options.base_model = "org/model";
  }

  std::vector<Manifest> manifests() const {
    Catalog catalog(bucket);
    catalog.refresh();
    std::vector<Manifest> found;
    for (const std::string& key : catalog.keys()) found.push_back(catalog.read(key));
    return found;
  }

  std::vector<Version> versions(ManifestKind kind) const {
    std::vector<Version> found;
    for (const Manifest& manifest : manifests()) {
      if (manifest.kind == kind) found.push_back(manifest.id.version);
    }
    return found;
  }

  // Shows a follower one file of the bucket, as a mount would, in a folder of its own.
  void reveal(const std::string& key) const { write_file(dir / "mount" / key, read_file(dir / "bucket" / key)); }
  void reveal(const Manifest& manifest) const {
    for (const ObjectRef& object : manifest.objects) reveal(manifest.key_of(object));
    reveal(manifest.key());
  }

  TempDir dir;
  std::shared_ptr<FaultyBucket> bucket = std::make_shared<FaultyBucket>(dir / "bucket");
  // The same folder, for counting what followers fetch apart from what the publisher reads back.
  std::shared_ptr<FaultyBucket> reader = std::make_shared<FaultyBucket>(dir / "bucket");
  std::shared_ptr<FaultyBucket> mount = std::make_shared<FaultyBucket>(dir / "mount");
  PublisherOptions options;
};

}  // namespace noria::testing
