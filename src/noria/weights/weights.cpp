#include "noria/weights/weights.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/base/parallel.h"

namespace noria {

void add_to_layout_hash(Hasher& layout, const TensorSpec& tensor) {
  layout.update(bytes_of(fmt::format("{} {} {}\n", tensor.name.size(), tensor.name, tensor.describe())));
}

Hash weights_hash(const Hash& layout_hash, std::span<const Hash> chunk_hashes) {
  static_assert(sizeof(Hash) == 16);
  Hasher hasher;
  hasher.update(std::as_bytes(std::span(layout_hash.bytes)));
  hasher.update(std::as_bytes(chunk_hashes));
  return hasher.finish();
}

Weights::Weights(std::span<const TensorView> tensors) : tensors_(sorted_by_name(tensors)) {
  Hasher layout;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const TensorView& tensor = tensors_[i];
    add_to_layout_hash(layout, tensor);
    elements_ += tensor.elements();
    bytes_ += tensor.data.size();
    first_chunks_.push_back(chunks_.size());
    for (std::size_t offset = 0; offset < tensor.data.size(); offset += kChunkBytes) {
      chunks_.push_back({i, offset, tensor.dtype, slice(tensor.data, offset, kChunkBytes)});
    }
  }
  first_chunks_.push_back(chunks_.size());
  layout_hash_ = layout.finish();
}

Hash Weights::hash() const {
  std::vector<Hash> hashes(chunks_.size());
  parallel_for(chunks_.size(), [&](std::size_t i) { hashes[i] = hash_bytes(chunks_[i].data); });
  return hash_from(hashes);
}

void check_same_layout(const Weights& first, std::string_view first_name, const Weights& second,
                       std::string_view second_name) {
  for (const TensorView& tensor : first.tensors()) {
    const TensorView* other = find_tensor(second.tensors(), tensor.name);
    if (other == nullptr) throw BadInput("tensor {} is in {} but not in {}", tensor.name, first_name, second_name);
    if (other->dtype != tensor.dtype || other->shape != tensor.shape) {
      throw BadInput("tensor {} is {} in {} but {} in {}", tensor.name, tensor.describe(), first_name,
                     other->describe(), second_name);
    }
  }
  if (first.tensors().size() != second.tensors().size()) check_same_layout(second, second_name, first, first_name);
}

}  // namespace noria
