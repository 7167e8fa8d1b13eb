#pragma once

#include <functional>
#include <map>
#include <vector>

#include "noria/base/layout.h"
#include "noria/model/adapter.h"
#include "noria/model/cache.h"
#include "noria/model/cuda/runtime.h"

namespace noria::model {

// Steps in which every sequence has one new token, as CUDA graphs. A graph is recorded at the first step of its size,
// and reads all that differs between steps from one buffer, the adapters' addresses included. The arguments must
// outlive it.
class DecodeGraphs {
 public:
  // Whether the model has every kernel that reads its inputs so.
  static bool suits(const Model& model);

  DecodeGraphs(const Model& model, const Cache& store, std::int64_t most_rows, std::int64_t longest);

  // Runs the step and returns the logits after each token, which are valid until the next. Undefined, with nothing
  // changed that the step would not write, if it is of another kind.
  at::Tensor logits(const Layout& layout, const std::vector<AdapterRange>& adapters);

 private:
  // What a graph's launches depend on.
  struct Shape {
    std::int64_t rows, rank = 0;
    // By Linear::index.
    std::vector<bool> adapted;

    auto operator<=>(const Shape&) const = default;
  };

  Shape shape_of(std::int64_t rows, const std::vector<AdapterRange>& adapters) const;
  void run(const Shape& shape) const;
  std::function<void()> record(const Shape& shape);

  const Model& model_;
  const Cache& store_;
  at::Tensor words_, logits_;
  cuda::Recorder recorder_;
  // An empty one could not be recorded.
  std::map<Shape, std::function<void()>> graphs_;
};

}  // namespace noria::model
