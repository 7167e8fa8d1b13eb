#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "noria/weights/delta.h"
#include "noria/weights/weights.h"

namespace noria {

// Writes to live weights and keeps what it overwrites, so that the weights as they were need no snapshot. It holds
// four bytes for each changed word, and never much more than the weights themselves.
class ChangeLog {
 public:
  // The weights must outlive the log.
  explicit ChangeLog(const LiveWeights& live);

  // `tensor` is a position in live.tensors(). Threads may write places that do not overlap at the same time.
  // Both throw BadInput, and write nothing, if the values do not fit the tensor.
  void write(std::size_t tensor, std::size_t first_element, Bytes values);
  void write_at(std::size_t tensor, std::span<const std::int64_t> rising_positions, Bytes values);

  // Extends this log back to the start of the one that ended where this one began.
  void prepend(ChangeLog&& earlier);
  // From the weights at the start of the log to the live ones.
  Delta encode() const { return encode(Tiles(*live_)); }
  // The same for some tiles of them.
  Delta encode(const Tiles& tiles) const;

 private:
  // A stretch of a tensor that is short enough for 16-bit offsets.
  struct Page {
    std::mutex mutex;
    // The offset, then the oldest value, of each word that has been changed, by offset.
    std::vector<std::uint32_t> entries;
    // Replaces the entries when they would be larger.
    std::vector<std::byte> whole;

    void add_later(std::span<const std::uint32_t> later, Bytes live, std::size_t word_bytes);
    void undo(std::size_t offset, MutableBytes part, std::size_t word_bytes) const;
  };

  void write_page(std::size_t tensor, std::size_t offset, Bytes values);
  // Of as many bytes as `scratch` has: where they lie, or written to it.
  Bytes old_bytes(std::size_t tensor, std::size_t offset, MutableBytes scratch) const;
  Page& page_at(std::size_t tensor, std::size_t offset);

  const LiveWeights* live_;
  std::vector<std::size_t> first_pages_;
  std::vector<Page> pages_;
};

}  // namespace noria
