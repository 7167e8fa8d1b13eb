#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "arrays.h"
#include "noria/base/random_id.h"
#include "noria/train/loop.h"
#include "noria/train/tenure.h"
#include "noria/train/trainer.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using namespace train;
using Path = std::filesystem::path;

// Batches and gradients cross into Python only to be checked against a reference.
using PlainSample = std::tuple<Tokens, std::vector<float>, double>;
using PlainGroup = std::pair<Tokens, std::vector<PlainSample>>;

metrics::Record compute_gradients(Trainer& trainer, const std::vector<PlainGroup>& plain) {
  std::vector<rollout::Group> groups;
  for (const auto& [prompt, samples] : plain) {
    groups.push_back({.prompt = prompt});
    for (const auto& [tokens, logprobs, advantage] : samples) {
      groups.back().samples.push_back({.tokens = tokens, .logprobs = logprobs, .advantage = advantage});
    }
  }
  return trainer.compute_gradients(groups);
}

std::map<std::string, Array> gradients(Trainer& trainer) {
  std::map<std::string, Array> arrays;
  for (const Trained& tensor : trainer.policy().trainables().tensors)
    arrays[tensor.name] = to_array(tensor.as_stored(tensor.grad));
  return arrays;
}

void connect(Trainer& trainer, const std::string& bucket, const std::string& base_model, std::size_t keep_versions,
             Version anchor_interval) {
  WeightPublisherOptions options;
  options.anchor_interval = anchor_interval;
  options.run_id = random_id();
  options.base_model = base_model;
  options.keep_versions = keep_versions;
  trainer.policy().connect(open_bucket(bucket), options);
}

}  // namespace

void bind_train(nb::module_& module) {
  nb::class_<Trainer>(module, "Trainer")
      .def(nb::init<const Path&, TrainerOptions, const std::optional<Path>&, const std::string&>(), "folder"_a,
           "options"_a, "adapter"_a = nb::none(), "process_group"_a = "", WithoutGil())
      .def("assist", &Trainer::assist, WithoutGil())
      .def("dismiss", &Trainer::dismiss, WithoutGil())
      .def_prop_ro("steps", &Trainer::steps)
      .def("compute_gradients", &compute_gradients, "groups"_a, WithoutGil(),
           "Each group is (prompt, samples), and each sample is (tokens, logprobs, advantage).")
      .def("gradients", &gradients)
      .def("update", &Trainer::update, WithoutGil())
      .def("connect", &connect, "bucket"_a, "base_model"_a, "keep_versions"_a, "anchor_interval"_a = 0, WithoutGil())
      .def(
          "publish",
          [](Trainer& trainer, Version version) {
            trainer.policy().publish(version);
            return trainer.policy().published_size();
          },
          "version"_a, WithoutGil())
      .def(
          "flush", [](Trainer& trainer) { trainer.policy().flush(); }, WithoutGil())
      .def(
          "save", [](Trainer& trainer, const Path& folder) { trainer.policy().save(folder); }, "folder"_a, WithoutGil())
      .def("save_checkpoint", &Trainer::save_checkpoint, "folder"_a, WithoutGil());

  nb::class_<Tenure>(module, "Tenure")
      .def(nb::init<Trainer&, std::shared_ptr<resume::Lease>, const resume::Snapshot*, WeightPublisherOptions,
                    resume::CheckpointOptions>(),
           "trainer"_a, "lease"_a, "checkpoint"_a.none(), "publishing"_a, "checkpointing"_a, nb::keep_alive<1, 2>(),
           WithoutGil())
      .def_prop_ro("trainer", &Tenure::trainer, nb::rv_policy::reference)
      .def_prop_ro("version", &Tenure::version)
      .def("begin", &Tenure::begin, "router_url"_a, "api_key"_a, WithoutGil())
      .def("prompts", &Tenure::prompts)
      .def("checkpoint_now", &Tenure::checkpoint_now, "fallback"_a, WithoutGil())
      .def("close", &Tenure::close, WithoutGil());

  nb::class_<Loop::Step>(module, "Step").def_ro("number", &Loop::Step::number).def_ro("metrics", &Loop::Step::metrics);

  nb::class_<Loop>(module, "Loop")
      .def(nb::init<Tenure&, rollout::Rollout&, metrics::Log&, rollout::Options>(), "tenure"_a, "rollout"_a, "log"_a,
           "options"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("run_until", &Loop::run_until, "steps"_a, WithoutGil())
      .def("log_evaluation", &Loop::log_evaluation, "record"_a, WithoutGil())
      .def("skip_prompt", &Loop::skip_prompt, "prompt"_a)
      .def("take_steps", &Loop::take_steps);
}

}  // namespace noria::bindings
