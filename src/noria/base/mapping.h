#pragma once

#include <filesystem>
#include <memory>

#include "noria/base/bytes.h"
#include "noria/base/error.h"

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

class NoScratchSpace : public Error {
 public:
  using Error::Error;
};

// A nameless file in the temporary folder (TMPDIR), for data that may be as large as a model. It leaves nothing behind
// however the process ends. If that folder is full, a small one moves to memory.
class ScratchFile {
 public:
  ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  // Throws NoScratchSpace.
  void append(Bytes bytes);
  std::size_t size() const { return size_; }
  // What has been appended so far. The mapping may outlive this object.
  Mapping<MutableBytes> map() const;

 private:
  void move_to_memory(std::size_t more);

  int descriptor_ = -1;
  bool in_memory_ = false;
  std::size_t size_ = 0;
};

// The stream's bytes in a scratch file.
Mapping<Bytes> spool(const ByteSource& content);

}  // namespace noria
