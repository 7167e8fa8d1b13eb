#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"

namespace noria {

// The manifests that a bucket lists, each fetched at most once. Not thread-safe.
class Catalog {
 public:
  explicit Catalog(std::shared_ptr<Bucket> bucket) : bucket_(std::move(bucket)) {}
  // A catalog that has been refreshed. Throws NotFound if the bucket has no version.
  static Catalog of_run(std::shared_ptr<Bucket> bucket);

  // Lists the bucket, and returns whether the listing has changed.
  bool refresh();
  // Oldest version first.
  const std::vector<std::string>& keys() const { return keys_; }
  bool lists(const std::string& key) const { return std::ranges::binary_search(keys_, key); }
  std::optional<Version> newest() const { return keys_.empty() ? std::nullopt : version_of_key(keys_.back()); }
  // Valid until the next refresh. Throws NotFound or Corrupt, and BadInput for a newer format or for a run other than
  // that of the first manifest read.
  const Manifest& read(const std::string& key);
  Bucket& bucket() const { return *bucket_; }

 private:
  std::shared_ptr<Bucket> bucket_;
  std::vector<std::string> keys_;
  std::map<std::string, Manifest> manifests_;
  std::optional<std::string> run_id_;
};

}  // namespace noria
