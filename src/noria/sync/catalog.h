#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "noria/base/error.h"
#include "noria/store/bucket.h"
#include "noria/sync/manifest.h"

namespace noria {

class OtherRun : public BadInput {
 public:
  using BadInput::BadInput;
};

// The manifests that a bucket lists, each fetched at most once. Not thread-safe.
class Catalog {
 public:
  explicit Catalog(std::shared_ptr<Bucket> bucket) : bucket_(std::move(bucket)) {}
  // A catalog that has been refreshed. Throws NotFound if the bucket has no version.
  static Catalog of_run(std::shared_ptr<Bucket> bucket);

  // These three return whether the keys have changed.
  // Lists every manifest. A version that has been `discovered` stays even so, since a mount's listing can lag.
  bool refresh(std::optional<Version> discovered = {});
  // Lists only what comes after the last key.
  bool look_for_newer();
  // Fetches a version's manifest by its key, with no listing.
  bool discover(Version version);

  // Oldest version first.
  const std::vector<std::string>& keys() const { return keys_; }
  bool lists(const std::string& key) const { return std::ranges::binary_search(keys_, key); }
  std::optional<Version> newest() const { return keys_.empty() ? std::nullopt : version_of_key(keys_.back()); }
  // The key need not be listed. Valid until the next refresh. Throws NotFound or Corrupt, BadInput for a newer format,
  // and OtherRun for a run other than that of the first manifest read.
  const Manifest& read(const std::string& key);
  // The next `read` fetches it again. What an earlier one gave is no longer valid.
  void forget(const std::string& key) { manifests_.erase(key); }
  // Saves fetching a manifest that the caller has written.
  void remember(const Manifest& manifest) { manifests_.emplace(manifest.key(), manifest); }
  Bucket& bucket() const { return *bucket_; }

 private:
  std::vector<std::string> list_after(const std::string& key);

  std::shared_ptr<Bucket> bucket_;
  std::vector<std::string> keys_;
  std::map<std::string, Manifest> manifests_;
  std::optional<std::string> run_id_;
};

}  // namespace noria
