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
  void get_range(const std::string& key, std::uint64_t offset, std::uint64_t size, const ByteSink& sink) override;
  std::vector<std::string> list(const std::string& folder) override;
  void remove(const std::string& key) override;
  void check_writable() override;
  void discard_unfinished(const std::string& folder) override;
  Seconds poll_interval() const override { return is_mount_ ? Seconds(0.5) : Bucket::poll_interval(); }
  std::size_t parallelism() const override { return is_mount_ ? 8 : 1; }

 private:
  std::filesystem::path path_of(const std::string& key) const;
  void remove_empty_folders(std::filesystem::path folder) const;

  std::filesystem::path root_;
  // Whether each call may cross a network.
  bool is_mount_ = false;
};

}  // namespace noria
