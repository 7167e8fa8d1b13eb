#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/base/files.h"
#include "noria/base/random_id.h"
#include "noria/run/batch_queue.h"
#include "noria/run/loop.h"
#include "noria/run/run_state.h"
#include "noria/run/trainer.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using run::BatchQueue, run::Loop, run::RunState, run::Trainer;

void connect_alone(Trainer& trainer, const std::shared_ptr<Bucket>& bucket, const std::string& base_model,
                   std::size_t keep_versions, Version anchor_interval) {
  WeightPublisherOptions options;
  options.anchor_interval = anchor_interval;
  options.run_id = random_id();
  options.base_model = base_model;
  options.keep_versions = keep_versions;
  trainer.connect(bucket, options);
}

void save_state(Trainer& trainer, const std::filesystem::path& file) {
  write_file(file, [&](const ByteSink& sink) { trainer.write_state(sink); });
}

void save_masters(Trainer& trainer, const std::filesystem::path& file) {
  run::LearnerState state = trainer.learner().state();
  std::erase_if(state.tensors, [](const TensorView& tensor) {
    return tensor.name.ends_with(".exp_avg") || tensor.name.ends_with(".exp_avg_sq");
  });
  save_safetensors(state.tensors, {{"format", "pt"}}, file);
}

void add_batch(BatchQueue& queue, rollout::Batch batch, const std::vector<std::int64_t>& prompt_ids,
               metrics::Record metrics) {
  for (std::size_t i = 0; i < batch.groups.size(); ++i) batch.groups[i].prompt_id = prompt_ids.at(i);
  batch.metrics = std::move(metrics);
  queue.add(std::move(batch));
}

void bind_trainer(nb::module_& module) {
  nb::class_<Trainer>(module, "Trainer")
      .def(nb::init<run::Learner&, std::filesystem::path>(), "learner"_a, "base_folder"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("learner", &Trainer::learner, nb::rv_policy::reference)
      .def_prop_ro("steps", &Trainer::steps)
      .def_prop_ro("is_sharded", [](const Trainer& self) { return self.shards() != nullptr; })
      .def_prop_ro("route_width", [](Trainer& self) { return self.learner().route_width(); })
      .def(
          "compute_gradients",
          [](Trainer& self, const rollout::Batch& batch) { return self.compute_gradients(batch.groups); }, "batch"_a,
          WithoutGil())
      .def(
          "gradients",
          [](Trainer& self) -> nb::any { return nb::borrow<nb::any>(nb::find(&self.learner()).attr("gradients")()); },
          "The learner's, for checks against a reference.")
      .def(
          "sum_logprobs",
          [](Trainer& self, const rollout::Batch& batch) { return self.learner().sum_logprobs(batch.groups); },
          "batch"_a, WithoutGil())
      .def("update", &Trainer::update, WithoutGil())
      .def("connect", &connect_alone, "bucket"_a, "base_model"_a, "keep_versions"_a, "anchor_interval"_a = 0,
           WithoutGil(), "Starts a run that keeps no checkpoints.")
      .def(
          "publish",
          [](Trainer& self, Version version) {
            self.publish(version);
            return self.published_size();
          },
          "version"_a, WithoutGil())
      .def("flush", &Trainer::flush, WithoutGil())
      .def("disconnect", &Trainer::disconnect, WithoutGil())
      .def("save", &Trainer::save, "folder"_a, WithoutGil())
      .def("save_masters", &save_masters, "file"_a, WithoutGil(), "The trained tensors in fp32.")
      .def("save_state", &save_state, "file"_a, WithoutGil())
      .def(
          "restore", [](Trainer& self, const std::filesystem::path& file) { self.restore(Safetensors::open(file)); },
          "file"_a, WithoutGil())
      .def("save_checkpoint", &Trainer::save_checkpoint, "folder"_a, WithoutGil());
}

}  // namespace

void bind_run(nb::module_& module) {
  bind_trainer(module);
  module.def("read_checkpoint_for", &run::read_checkpoint_for, "trainer"_a, "buckets"_a, "step"_a.none(), WithoutGil());
  nb::class_<RunState>(module, "RunState")
      .def(nb::init<Trainer&, std::shared_ptr<resume::Lease>, const resume::Snapshot*, WeightPublisherOptions,
                    resume::CheckpointOptions, bool>(),
           "trainer"_a, "lease"_a, "checkpoint"_a.none(), "publishing"_a, "checkpointing"_a,
           "starts_from_base"_a = true, nb::keep_alive<1, 2>(), WithoutGil())
      .def_prop_ro("trainer", &RunState::trainer, nb::rv_policy::reference)
      .def_prop_ro("lease", &RunState::lease, nb::rv_policy::reference)
      .def_prop_ro("version", &RunState::version)
      .def("begin", &RunState::begin, "router_url"_a, "api_key"_a, WithoutGil())
      .def("consume_prompt", &RunState::consume_prompt, "prompt"_a)
      .def("prompts", &RunState::prompts)
      .def("checkpoint_now", &RunState::checkpoint_now, "fallback"_a, WithoutGil())
      .def("close", &RunState::close, WithoutGil());

  nb::class_<BatchQueue, rollout::BatchSource>(module, "BatchQueue")
      .def(nb::init<>())
      .def("has_room", &BatchQueue::has_room)
      .def("add", &add_batch, "batch"_a, "prompt_ids"_a, "metrics"_a, WithoutGil(), "An id for each group.")
      .def("stop", &BatchQueue::stop);

  nb::class_<Loop::Step>(module, "Step").def_ro("number", &Loop::Step::number).def_ro("metrics", &Loop::Step::metrics);
  nb::class_<Loop>(module, "Loop")
      .def(nb::init<RunState&, rollout::BatchSource&, metrics::Log&, rollout::Options>(), "state"_a, "source"_a,
           "log"_a, "options"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("run_until", &Loop::run_until, "steps"_a, WithoutGil())
      .def("log_evaluation", &Loop::log_evaluation, "record"_a, WithoutGil())
      .def("take_idle_s", &Loop::take_idle_s)
      .def("skip_prompt", &Loop::skip_prompt, "prompt"_a)
      .def("take_steps", &Loop::take_steps);
  destroy_without_gil<Trainer>();
  destroy_without_gil<RunState>();
  destroy_without_gil<Loop>();
}

}  // namespace noria::bindings
