#include "noria/weights/rewrite.h"

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/weights/in_order.h"

namespace noria {

namespace fs = std::filesystem;

Hash rewrite_weights(const Weights& old, const std::vector<RewrittenFile>& files, const ChunkRewriter& rewrite) {
  std::vector<Hash> hashes(old.chunks().size());
  for (const RewrittenFile& file : files) {
    std::vector<std::size_t> chunks;
    for (const TensorView& tensor : file.plan.tensors) {
      const std::size_t index = old.index_of(tensor.name);
      for (std::size_t chunk = old.first_chunk(index); chunk < old.first_chunk(index + 1); ++chunk)
        chunks.push_back(chunk);
    }
    const auto produce = [&](std::size_t i) {
      std::string content;
      content.reserve(old.chunks()[chunks[i]].data.size());
      hashes[chunks[i]] = rewrite(chunks[i], [&](Bytes piece) { content += text_of(piece); });
      return content;
    };
    write_file(file.path, [&](const ByteSink& sink) {
      sink(bytes_of(file.plan.header));
      produce_in_order(chunks.size(), 2, produce,
                       [&](std::size_t, const std::string& content) { sink(bytes_of(content)); });
    });
  }
  return old.hash_from(hashes);
}

PendingOutput::PendingOutput(const fs::path& destination, Kind kind)
    : destination_(fs::weakly_canonical(fs::absolute(destination))) {
  if (!destination_.has_filename()) destination_ = destination_.parent_path();
  const bool is_folder = fs::is_directory(destination_);
  if (kind == Kind::kFile && fs::exists(destination_) && !fs::is_regular_file(destination_)) {
    throw BadInput("{} exists and is not a plain file", destination.string());
  }
  if (kind == Kind::kFolder && fs::exists(destination_) && !(is_folder && fs::is_empty(destination_))) {
    throw BadInput("{} exists and is not an empty folder", destination.string());
  }
  // A folder that exists may be a mount point or the working directory, so it is filled rather than replaced.
  partial_ = partial_path(is_folder ? destination_ / "output" : destination_);
}

PendingOutput::~PendingOutput() {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);
}

void PendingOutput::commit() const {
  if (!fs::is_directory(destination_)) {
    fs::rename(partial_, destination_);
    return;
  }
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(partial_), {})) {
    fs::rename(file, destination_ / file.filename());
  }
}

}  // namespace noria
