#pragma once

#include <filesystem>

#include "noria/store/bucket.h"

namespace noria {

// A bucket in a local or mounted folder, with one file for each object.
class DirectoryBucket final : public Bucket {
 public:
  explicit DirectoryBucket(const std::filesystem::path& root);

  std::string url() const override { return root_.string(); }
  bool put(const std::string& key, const ByteSource& content) override;
  void get(const std::string& key, const ByteSink& sink) override;
  std::vector<std::string> list(const std::string& folder) override;
  void remove(const std::string& key) override;

 private:
  std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path root_;
};

}  // namespace noria
