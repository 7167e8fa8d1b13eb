#pragma once

#include <optional>
#include <vector>

#include "noria/model/model.h"
#include "noria/weights/tensor.h"

namespace noria::model {

// A model's weights as host memory, which is what weight sync reads and writes. With the vector kernels these are the
// live weights themselves, and upload() does nothing. On any other device they are a copy.
class HostWeights {
 public:
  explicit HostWeights(const Model& model);

  // In the order of Model::parameters().
  const std::vector<MutableTensorView>& views() const { return views_; }
  bool is_copy() const { return is_copy_; }
  // Brings changes to the device: those at these flat positions of one tensor, or all of it.
  void upload(std::size_t tensor, const std::optional<std::vector<std::int64_t>>& positions = std::nullopt) const;

 private:
  bool is_copy_;
  std::vector<at::Tensor> live_, host_;
  std::vector<MutableTensorView> views_;
};

}  // namespace noria::model
