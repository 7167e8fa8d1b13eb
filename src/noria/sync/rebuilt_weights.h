#pragma once

#include "noria/sync/route.h"
#include "noria/weights/digest.h"
#include "noria/weights/scratch_weights.h"

namespace noria {

// All of a version's weights in a scratch file, which nothing serves. After a failure they are worthless.
class RebuiltWeights {
 public:
  // The route has a start.
  RebuiltWeights(const Route& route, const VersionId& id) : weights_(allocate(route)) { advance(route, id); }

  void advance(const Route& route, const VersionId& id) {
    for (const Replay& replay : route.replays_on({weights_})) replay.overwrite();
    if (!route.selection) return;
    Digest digest;
    for (const TensorView& tensor : tensors()) digest += Digest::of(tensor, Shape(tensor.shape.size()), tensor.shape);
    if (digest.hash() != id.weights_hash) {
      throw Corrupt("version {} does not replay to the hash that it names", id.version);
    }
  }

  const std::vector<TensorView>& tensors() const { return weights_.tensors(); }

 private:
  std::vector<MutableTensorView> allocate(const Route& route) {
    for (const TensorSpec& spec : route.specs()) file_.add_zeros(spec);
    return file_.tensors();
  }

  ScratchWeights file_;
  const LiveWeights weights_;
};

}  // namespace noria
