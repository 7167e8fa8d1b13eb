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
  void add(const TensorView& tensor) {
    if (mapping_.owner) throw Error("tensor {} comes after the copy has been mapped", tensor.name);
    file_.append(tensor.data);
    file_.append(Bytes(kPadding).first(-tensor.data.size() % kPadding.size()));
    specs_.push_back(tensor);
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
