#include "noria/resume/log_segments.h"

#include <fstream>
#include <ranges>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/sync/objects.h"

namespace noria::resume {
namespace {

constexpr const char* kSegmentFolder = "log-segments";
// The hash of the segment before, in hex, or zeros.
constexpr std::size_t kLinkBytes = 32;

std::string segment_key(Hash hash) { return fmt::format("{}/{}", kSegmentFolder, hash.hex()); }

}  // namespace

LogUploader::Tail LogUploader::upload(Bucket& bucket, const std::filesystem::path& log) {
  Position& position = positions_[log];
  std::ifstream file(log, std::ios::binary);
  file.seekg(position.offset);
  while (true) {
    std::string bytes(kLogSegmentBytes, '\0');
    file.read(bytes.data(), std::ssize(bytes));
    if (!file && !file.eof()) throw Error("cannot read {}", log.string());
    bytes.resize(file.gcount());
    if (bytes.size() < kLogSegmentBytes) return {position.last_segment, std::move(bytes)};

    if (!inherited_) {
      const std::vector<std::string> keys = bucket.list(kSegmentFolder);
      inherited_.emplace(keys.begin(), keys.end());
    }
    const std::string segment = position.last_segment.value_or(Hash{}).hex() + bytes;
    const Hash hash = hash_bytes(bytes_of(segment));
    if (!inherited_->contains(segment_key(hash))) {
      static_cast<void>(bucket.put(segment_key(hash), source_of(bytes_of(segment))));
    }
    position = {position.offset + std::ssize(bytes), hash};
  }
}

void read_log_segments(Bucket& bucket, Hash last, const ByteSink& sink) {
  std::vector<Mapping<Bytes>> newest_first;
  const auto deliver = [&] {
    for (const Mapping<Bytes>& segment : std::views::reverse(newest_first)) sink(segment.bytes.subspan(kLinkBytes));
  };
  try {
    while (last != Hash{}) {
      const ObjectRef object{"", kLinkBytes + kLogSegmentBytes, last};
      newest_first.push_back(spool([&](const ByteSink& to) { fetch_object(bucket, segment_key(last), object, to); }));
      last = Hash::parse(text_of(newest_first.back().bytes.first(kLinkBytes))).value_or(Hash{});
    }
  } catch (const Error&) {
    deliver();
    throw;
  }
  deliver();
}

}  // namespace noria::resume
