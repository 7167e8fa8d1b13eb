#include "noria/base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "noria/base/error.h"

namespace noria {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostInMemory = 256 << 20;

// Empty, with errno set, on failure.
Mapping<MutableBytes> map_descriptor(int descriptor, std::size_t size, int protection) {
  void* const address = mmap(nullptr, size, protection, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) return {};
  return {{static_cast<std::byte*>(address), size}, {address, [size](void* mapped) { munmap(mapped, size); }}};
}

fs::path scratch_folder() {
  std::error_code unusable;
  return fs::temp_directory_path(unusable);
}

[[noreturn]] void fail_scratch(int error = errno) {
  throw NoScratchSpace("cannot use a scratch file in {} (TMPDIR chooses the folder): {}", scratch_folder().string(),
                       std::generic_category().message(error));
}

}  // namespace

Mapping<Bytes> map_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw NotFound("there is no file {}", path.string());
  const std::size_t size = fs::file_size(path);
  if (size == 0) return {};
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const auto mapping = descriptor < 0 ? Mapping<MutableBytes>{} : map_descriptor(descriptor, size, PROT_READ);
  const int error = errno;
  if (descriptor >= 0) close(descriptor);
  if (!mapping.owner) throw Error("cannot read {}: {}", path.string(), std::generic_category().message(error));
  return {mapping.bytes, mapping.owner};
}

ScratchFile::ScratchFile() {
  const fs::path folder = scratch_folder();
  std::string name = folder / "noria-XXXXXX";
  if (!folder.empty()) descriptor_ = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ < 0) {
    move_to_memory(0);
  } else {
    unlink(name.c_str());
  }
}

ScratchFile::~ScratchFile() { close(descriptor_); }

void ScratchFile::append(Bytes bytes) {
  if (in_memory_ && size_ + bytes.size() > kMostInMemory) fail_scratch(ENOSPC);
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      size_ += written;
      bytes = bytes.subspan(written);
    } else if (errno != EINTR) {
      move_to_memory(bytes.size());
    }
  }
}

void ScratchFile::move_to_memory(std::size_t more) {
  if (in_memory_ || size_ + more > kMostInMemory) fail_scratch();
  const Mapping<MutableBytes> written = map();
  const int memory = memfd_create("noria", MFD_CLOEXEC);
  if (memory < 0) fail_scratch();
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = memory;
  in_memory_ = true;
  size_ = 0;
  append(written.bytes);
}

Mapping<MutableBytes> ScratchFile::map() const {
  if (size_ == 0) return {};
  auto mapping = map_descriptor(descriptor_, size_, PROT_READ | PROT_WRITE);
  if (!mapping.owner) fail_scratch();
  return mapping;
}

Mapping<Bytes> spool(const ByteSource& content) {
  ScratchFile file;
  content([&](Bytes piece) { file.append(piece); });
  const auto mapping = file.map();
  return {mapping.bytes, mapping.owner};
}

}  // namespace noria
