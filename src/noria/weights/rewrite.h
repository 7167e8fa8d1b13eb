#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "noria/weights/safetensors.h"
#include "noria/weights/weights.h"

// Writing checkpoints that are computed from others, a few chunks at a time.
namespace noria {

// Gives the sink the new content of a chunk, and returns its hash. Many threads call it.
using ChunkRewriter = std::function<Hash(std::size_t chunk, const ByteSink& sink)>;

struct RewrittenFile {
  std::filesystem::path path;
  SafetensorsPlan plan;
};

// Writes the files, which between them hold each of the tensors once, and returns the hash of the new weights.
Hash rewrite_weights(const Weights& old, const std::vector<RewrittenFile>& files, const ChunkRewriter& rewrite);

// A file or folder that is prepared out of sight, and leaves nothing unless it is committed.
class PendingOutput {
 public:
  enum class Kind { kFile, kFolder };

  // Throws BadInput if that would replace anything but a plain file by a file, or an empty folder by a folder.
  PendingOutput(const std::filesystem::path& destination, Kind kind);
  PendingOutput(const PendingOutput&) = delete;
  PendingOutput& operator=(const PendingOutput&) = delete;
  ~PendingOutput();

  // Where to write meanwhile.
  const std::filesystem::path& path() const { return partial_; }
  void commit() const;

 private:
  std::filesystem::path destination_;
  std::filesystem::path partial_;
};

}  // namespace noria
