#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>

#include "noria/sync/shard_follower.h"
#include "noria/sync/shard_publisher.h"
#include "noria/weights/scratch_weights.h"
#include "publishers.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

// An offset and a size.
using PythonBox = std::pair<Shape, Shape>;
using PythonBoxes = std::map<std::string, PythonBox>;
// A tensor's name, dtype and whole shape, and the box that a rank holds.
using PythonPart = std::tuple<std::string, std::string, Shape, PythonBox>;
// The parts, the dimension and the index.
using PythonCut = std::tuple<std::uint32_t, std::optional<std::uint32_t>, std::uint32_t>;

Boxes boxes_of(const PythonBoxes& given) {
  Boxes boxes;
  for (const auto& [name, box] : given) boxes[name] = {box.first, box.second};
  return boxes;
}

ShardLayout layout_from(const std::vector<std::vector<PythonPart>>& ranks,
                        const std::map<std::string, PythonCut>& given_cuts) {
  std::vector<std::vector<ShardLayout::Part>> parts;
  for (const std::vector<PythonPart>& held : ranks) {
    parts.emplace_back();
    for (const auto& [name, dtype, shape, box] : held) {
      parts.back().push_back({spec_of(name, dtype, shape), {box.first, box.second}});
    }
  }
  std::map<std::string, Cut> cuts;
  for (const auto& [name, cut] : given_cuts) cuts[name] = std::make_from_tuple<Cut>(cut);
  return ShardLayout::of(parts, cuts);
}

Boxes boxes_of(const std::vector<PythonPart>& parts) {
  Boxes boxes;
  for (const auto& [name, dtype, shape, box] : parts) boxes[name] = {box.first, box.second};
  return boxes;
}

struct HeldShardPublisher {
  HeldShardPublisher(const std::shared_ptr<Bucket>& bucket, const std::vector<std::vector<PythonPart>>& ranks,
                     const std::map<std::string, PythonCut>& cuts, std::uint32_t rank,
                     const std::vector<PythonTensor>& tensors, const WeightPublisherOptions& options)
      : tensors(tensors),
        publisher(bucket, layout_from(ranks, cuts), rank, views_of(tensors), boxes_of(ranks.at(rank)), options) {}
  std::vector<PythonTensor> tensors;
  ShardPublisher publisher;
};

class HeldShardFollower {
 public:
  HeldShardFollower(const std::shared_ptr<Bucket>& bucket, const std::optional<std::filesystem::path>& base_folder)
      : follower(bucket, base_folder.value_or("")) {}

  void hold(const std::vector<PythonTensor>& tensors, const PythonBoxes& boxes) {
    staged_ = nullptr;
    follower.hold(views_of(tensors), boxes_of(boxes));
    tensors_ = tensors;
  }

  std::pair<std::string, std::uint64_t> stage(Version version) {
    staged_ = nullptr;
    staged_ = &follower.stage(version);
    return {staged_->id.name, staged_->bytes};
  }

  std::optional<Array<std::int64_t>> positions(std::size_t tensor) const {
    if (staged_ == nullptr) throw Error("no version is staged");
    std::optional<std::vector<std::int64_t>> places;
    {
      const GilReleased released;
      places = staged_->patch.positions(view_of(tensors_.at(tensor)));
    }
    return places ? std::optional(to_array(std::move(*places))) : std::nullopt;
  }

  // A box that is left out is the whole tensor, and no boxes at all are the whole model.
  std::vector<PythonPart> covering(Version version,
                                   const std::optional<std::map<std::string, std::optional<PythonBox>>>& given) {
    const ShardLayout& layout = follower.layout_of(version);
    Boxes wanted;
    for (const TensorSpec& tensor : layout.tensors()) {
      if (!given) wanted[tensor.name] = Box::whole(tensor.shape);
    }
    for (const auto& [name, box] : given.value_or(std::map<std::string, std::optional<PythonBox>>())) {
      wanted[name] = box ? Box{box->first, box->second} : Box::whole(layout.at(name).shape);
    }
    std::vector<PythonPart> parts;
    for (const auto& [name, box] : layout.covering(wanted)) {
      const TensorSpec& tensor = layout.at(name);
      parts.emplace_back(name, dtype_name(tensor.dtype), tensor.shape, PythonBox(box.offset, box.size));
    }
    return parts;
  }

  ShardFollower follower;

 private:
  std::vector<PythonTensor> tensors_;
  const ShardFollower::Staged* staged_ = nullptr;
};

// Returns the names of those that the checkpoint does not have in that dtype and shape, and that are zeros instead.
std::vector<std::string> copy_parts(const std::optional<std::filesystem::path>& folder,
                                    const std::vector<PythonPart>& parts, ScratchWeights& copy) {
  const std::optional<Checkpoint> checkpoint = folder ? std::optional(Checkpoint::open(*folder)) : std::nullopt;
  std::vector<std::string> absent;
  for (const auto& [name, dtype, shape, box] : parts) {
    const TensorSpec local = spec_of(name, dtype, box.second);
    const TensorView* source = checkpoint ? checkpoint->find(name) : nullptr;
    if (source == nullptr || source->dtype != local.dtype || source->shape != shape) {
      copy.add_zeros(local);
      absent.push_back(name);
    } else {
      const Strides strides(Box::whole(shape), {box.first, box.second}, dtype_bits(local.dtype) / 8);
      copy.add(local, [&](const ByteSink& sink) { Tiles({{source, local.shape, strides}}).stream(sink); });
    }
  }
  return absent;
}

}  // namespace

void bind_shards(nb::module_& module) {
  using Publisher = HeldShardPublisher;
  bind_publishing<Publisher>(module, "ShardPublisher")
      .def(nb::init<const std::shared_ptr<Bucket>&, const std::vector<std::vector<PythonPart>>&,
                    const std::map<std::string, PythonCut>&, std::uint32_t, const std::vector<PythonTensor>&,
                    const WeightPublisherOptions&>(),
           "bucket"_a, "ranks"_a, "cuts"_a, "rank"_a, "tensors"_a.noconvert(), "options"_a, WithoutGil())
      .def("greeting", [](const Publisher& self) { return self.publisher.greeting(); })
      .def(
          "start", [](Publisher& self, const std::vector<std::string>& greetings) { self.publisher.start(greetings); },
          "greetings"_a, WithoutGil())
      .def(
          "publish",
          [](Publisher& self, Version version, std::optional<std::int64_t> step) {
            self.publisher.publish(version, step);
          },
          "version"_a, "step"_a.none(), WithoutGil());
  // A run's options ask its lease's bucket, which the publisher cannot stop.
  destroy_without_gil<Publisher>();

  using Follower = HeldShardFollower;
  nb::class_<Follower>(module, "ShardFollower")
      .def(nb::init<const std::shared_ptr<Bucket>&, const std::optional<std::filesystem::path>&>(), "bucket"_a,
           "base_folder"_a.none())
      .def("hold", &Follower::hold, "tensors"_a.noconvert(), "boxes"_a)
      .def(
          "newest", [](Follower& self) { return self.follower.newest(); }, WithoutGil())
      .def("covering", &Follower::covering, "version"_a, "wanted"_a.none(), WithoutGil())
      .def("stage", &Follower::stage, "version"_a, WithoutGil(), "Returns its name, and the bytes fetched.")
      .def("positions", &Follower::positions, "tensor"_a, "Where the staged version changes it, or None for anywhere.")
      .def(
          "commit", [](Follower& self) { self.follower.commit(); }, WithoutGil())
      .def("stop", [](Follower& self) { self.follower.stop(); });
  module.def("copy_parts", &copy_parts, "folder"_a.none(), "parts"_a, "copy"_a, WithoutGil());
}

}  // namespace noria::bindings
