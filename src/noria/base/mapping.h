#pragma once

#include <filesystem>
#include <memory>

#include "noria/base/bytes.h"

namespace noria {

// A file's content in memory that the kernel pages in and out, so that it is no part of the heap.
// The bytes stay valid while any copy of this object lives.
template <class Span>
struct Mapping {
  Span bytes;
  std::shared_ptr<const void> owner;
};

// Throws NotFound. The file must not shrink while it is mapped.
Mapping<Bytes> map_file(const std::filesystem::path& path);

// A nameless file in the temporary folder (TMPDIR), for data that may be as large as a model. It leaves nothing behind
// however the process ends.
class ScratchFile {
 public:
  ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  void append(Bytes bytes);
  std::size_t size() const { return size_; }
  // What has been appended so far. The mapping may outlive this object.
  Mapping<MutableBytes> map() const;

 private:
  int descriptor_;
  std::size_t size_ = 0;
};

// The stream's bytes in a scratch file.
Mapping<Bytes> spool(const ByteSource& content);

}  // namespace noria
