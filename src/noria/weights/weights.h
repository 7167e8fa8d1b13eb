#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "noria/weights/hash.h"
#include "noria/weights/tensor.h"

namespace noria {

// Part of the delta format and of the weights' hash.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 21;

// A piece of one tensor that is hashed and coded on its own.
struct Chunk {
  std::size_t tensor = 0;
  std::size_t offset = 0;
  Dtype dtype{};
  Bytes data;
};

// The two levels of the weights hash. A layout's tensors are added in the order of their names.
void add_to_layout_hash(Hasher& layout, const TensorSpec& tensor);
Hash weights_hash(const Hash& layout_hash, std::span<const Hash> chunk_hashes);

// Views of all of a model's tensors, sorted by name and cut into chunks.
class Weights {
 public:
  // Throws BadInput for a repeated name, or for data that does not fit its shape.
  explicit Weights(std::span<const TensorView> tensors);

  const std::vector<TensorView>& tensors() const { return tensors_; }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  std::uint64_t elements() const { return elements_; }
  std::uint64_t bytes() const { return bytes_; }
  // The position in tensors() of a tensor that is there.
  std::size_t index_of(std::string_view name) const { return find_tensor(tensors_, name) - tensors_.data(); }
  // The positions in chunks() of a tensor's chunks start here, and end where the next tensor's start.
  std::size_t first_chunk(std::size_t tensor) const { return first_chunks_[tensor]; }

  // Of the names, dtypes and shapes.
  const Hash& layout_hash() const { return layout_hash_; }
  // Of the layout and every byte, however the tensors are spread over files. It reads them all, in parallel.
  Hash hash() const;
  // The hash of weights that have this layout and chunks with these hashes.
  Hash hash_from(std::span<const Hash> chunk_hashes) const { return weights_hash(layout_hash_, chunk_hashes); }

 private:
  std::vector<TensorView> tensors_;
  std::vector<Chunk> chunks_;
  std::vector<std::size_t> first_chunks_;
  std::uint64_t elements_ = 0;
  std::uint64_t bytes_ = 0;
  Hash layout_hash_;
};

// Weights that may be written.
class LiveWeights : public Weights {
 public:
  explicit LiveWeights(std::span<const MutableTensorView> tensors) : Weights(read_only(tensors)) {}

  // `part` lies in one of the tensors of live weights.
  static MutableBytes writable(Bytes part) { return {const_cast<std::byte*>(part.data()), part.size()}; }
};

// Throws BadInput that names the first tensor whose presence, dtype or shape differs.
void check_same_layout(const Weights& first, std::string_view first_name, const Weights& second,
                       std::string_view second_name);

}  // namespace noria
