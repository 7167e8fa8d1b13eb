#pragma once

#include <array>
#include <vector>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/weights/tensor.h"

namespace noria {

// A writable copy of some tensors in a scratch file, and so off the heap.
class ScratchWeights {
 public:
  // Only before the first call to tensors().
  void add(const TensorView& tensor) { add(tensor, source_of(tensor.data)); }
  void add(const TensorSpec& tensor, const ByteSource& content) {
    if (mapping_.owner) throw Error("tensor {} comes after the copy has been mapped", tensor.name);
    content([&](Bytes piece) { file_.append(piece); });
    file_.append(Bytes(kPadding).first(-file_.size() % kPadding.size()));
    specs_.push_back(tensor);
  }
  // The zeros are written, so that a full disk shows here and not as a signal later.
  void add_zeros(const TensorSpec& tensor) {
    const std::size_t size = tensor.byte_size().value();
    const std::vector<std::byte> zeros(std::min<std::size_t>(size, 1 << 20));
    add(tensor, [&](const ByteSink& sink) {
      for (std::size_t done = 0; done < size; done += zeros.size()) sink(slice(Bytes(zeros), 0, size - done));
    });
  }

  // In the order in which they were added, each one aligned, and valid as long as this object.
  std::vector<MutableTensorView> tensors() {
    if (!mapping_.owner) mapping_ = file_.map();
    std::vector<MutableTensorView> views;
    std::size_t offset = 0;
    for (const TensorSpec& spec : specs_) {
      views.push_back({spec, mapping_.bytes.subspan(offset, spec.byte_size().value())});
      offset += views.back().data.size() + -views.back().data.size() % kPadding.size();
    }
    return views;
  }

 private:
  static constexpr std::array<std::byte, 64> kPadding{};

  ScratchFile file_;
  std::vector<TensorSpec> specs_;
  Mapping<MutableBytes> mapping_;
};

}  // namespace noria
