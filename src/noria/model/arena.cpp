#include "noria/model/arena.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>

#include <algorithm>

#include "noria/base/error.h"

namespace noria::model {
namespace {

constexpr std::int64_t kLeastBlockBytes = 256 << 20;
constexpr std::int64_t kCacheLine = 64;

// A page takes memory once it is written.
at::Tensor map_block(std::int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw Error("out of memory: cannot get {} MiB more", bytes >> 20);
  madvise(data, bytes, MADV_HUGEPAGE);
  return at::from_blob(data, {bytes}, [bytes](void* block) { munmap(block, bytes); }, at::kByte);
}

}  // namespace

at::Tensor Arena::take(at::IntArrayRef shape, at::ScalarType type) {
  if (!device_.is_cpu()) return at::empty(shape, at::dtype(type).device(device_));
  const std::int64_t bytes = c10::multiply_integers(shape) * static_cast<std::int64_t>(c10::elementSize(type));
  if (next_.offset > 0 && next_.offset + bytes > blocks_[next_.block].numel()) next_ = {next_.block + 1, 0};
  if (next_.block == blocks_.size()) blocks_.emplace_back();
  at::Tensor& block = blocks_[next_.block];
  if (!block.defined() || block.numel() < bytes) block = map_block(std::max(bytes, kLeastBlockBytes));
  const std::int64_t offset = next_.offset;
  next_.offset += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  return at::from_blob(block.data_ptr<std::uint8_t>() + offset, shape, [block](void*) {}, type);
}

}  // namespace noria::model
