#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "noria/store/bucket.h"
#include "noria/weights/hash.h"

// A run's logs only grow, so checkpoints share them. Each whole segment is stored once, under its hash and with that
// of the one before. A checkpoint holds the last hash and the bytes after that segment.
namespace noria::resume {

inline constexpr std::size_t kLogSegmentBytes = 1 << 20;

// For one bucket, and one thread at a time.
class LogUploader {
 public:
  struct Tail {
    std::optional<Hash> last_segment;
    std::string bytes;
  };

  // Stores the segments that the bucket lacks. The file must not have changed since the last call, but for appends.
  Tail upload(Bucket& bucket, const std::filesystem::path& log);

 private:
  struct Position {
    std::int64_t offset = 0;
    std::optional<Hash> last_segment;
  };

  std::map<std::filesystem::path, Position> positions_;
  // The keys that earlier trainers have left.
  std::optional<std::set<std::string>> inherited_;
};

// Streams the segments up to this one. If one is damaged, it streams those after it and throws Corrupt or NotFound.
void read_log_segments(Bucket& bucket, Hash last, const ByteSink& sink);

}  // namespace noria::resume
