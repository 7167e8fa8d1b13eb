#include "noria/run/learner.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "noria/run/group_words.h"
#include "noria/run/packing.h"
#include "noria/run/update_rules.h"
#include "tensors.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

// Python objects that C++ holds, and may let go of on any thread.
std::shared_ptr<const void> hold(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            nb::handle(held).dec_ref();
          }};
}

// Calls the Python subclass's methods of the same names.
class PythonLearner final : public run::Learner {
 public:
  std::int64_t steps() const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::int64_t>(method("steps")());
  }

  metrics::Record compute_gradients(std::span<const rollout::Group> groups,
                                    const std::function<void()>& between) override {
    rollout::Batch batch{.groups = {groups.begin(), groups.end()}};
    const nb::gil_scoped_acquire gil;
    return nb::cast<metrics::Record>(method("compute_gradients")(
        nb::cast(std::move(batch)), nb::cpp_function([between] { between(); }, WithoutGil())));
  }

  metrics::Record update(run::WeightWriter* writer) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<metrics::Record>(method("update")(nb::cast(writer, nb::rv_policy::reference)));
  }

  bool trains_adapter() const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(method("trains_adapter")());
  }

  Files adapter_files() override {
    const nb::gil_scoped_acquire gil;
    Files files;
    for (const auto& [name, content] : nb::cast<std::map<std::string, nb::bytes>>(method("adapter_files")())) {
      files[name].assign(content.c_str(), content.size());
    }
    return files;
  }

  std::vector<MutableTensorView> weights() override {
    const nb::gil_scoped_acquire gil;
    return views_of(nb::cast<std::vector<PythonTensor>>(method("weights")(), false));
  }

  run::LearnerState state() override {
    const nb::gil_scoped_acquire gil;
    const nb::object tensors = method("state")();
    return {read_only(views_of(nb::cast<std::vector<PythonTensor>>(tensors, false))), hold(tensors)};
  }

  // The arrays are read-only, and valid only during the call.
  void restore(std::int64_t steps, std::span<const TensorView> tensors) override {
    const nb::gil_scoped_acquire gil;
    nb::list raw;
    for (const TensorView& tensor : tensors) {
      const Array<const std::uint8_t> bytes(tensor.data.data(), {tensor.data.size()});
      raw.append(nb::make_tuple(tensor.name, std::string(dtype_name(tensor.dtype)), tensor.shape,
                                nb::cast(bytes, nb::rv_policy::reference)));
    }
    method("restore")(steps, raw);
  }

 private:
  nb::object method(const char* name) const { return nb::find(static_cast<const run::Learner*>(this)).attr(name); }
};

using PlainInsertions = std::vector<std::pair<std::size_t, Tokens>>;
using PlainSample = std::variant<std::tuple<Tokens, std::vector<float>, double>,
                                 std::tuple<Tokens, std::vector<float>, double, PlainInsertions>>;
using PlainGroups = std::vector<std::pair<Tokens, std::vector<PlainSample>>>;

rollout::Sample sample_of(const PlainSample& plain) {
  rollout::Sample sample;
  std::visit(
      [&](const auto& parts) {
        sample = {.tokens = std::get<0>(parts), .logprobs = std::get<1>(parts), .advantage = std::get<2>(parts)};
      },
      plain);
  if (const auto* episode = std::get_if<1>(&plain)) {
    for (const auto& [before, tokens] : std::get<3>(*episode)) sample.insertions.push_back({before, tokens});
  }
  return sample;
}

void make_batch(rollout::Batch* self, const PlainGroups& plain) {
  std::vector<rollout::Group>& groups = (new (self) rollout::Batch)->groups;
  for (const auto& [prompt, samples] : plain) {
    groups.push_back({.prompt = prompt});
    for (const PlainSample& sample : samples) groups.back().samples.push_back(sample_of(sample));
  }
}

std::vector<run::MicroBatch> micro_batches(const rollout::Batch& batch, int rank, int ranks, std::int64_t token_budget,
                                           bool with_zero_advantage, bool share_prefixes) {
  run::Forest share = run::share_of(run::sort_samples(batch.groups, with_zero_advantage), rank, ranks, {});
  return run::pack(share, token_budget, share_prefixes);
}

template <auto Member>
auto target_column(const run::MicroBatch& batch) {
  std::vector<std::remove_cvref_t<decltype(run::Target{}.*Member)>> values;
  values.reserve(batch.targets.size());
  for (const run::Target& target : batch.targets) values.push_back(target.*Member);
  return values;
}

void bind_batches(nb::module_& module) {
  using run::MicroBatch, run::Target;
  nb::class_<MicroBatch>(module, "MicroBatch", "As in run/packing.h. The columns have a value for each target.")
      .def_prop_ro("tokens", [](const MicroBatch& self) { return self.layout.tokens; })
      .def_prop_ro(
          "spans",
          [](const MicroBatch& self) {
            std::vector<std::tuple<std::int64_t, std::int64_t, std::vector<std::int64_t>>> spans;
            spans.reserve(self.layout.spans.size());
            for (const auto& span : self.layout.spans) spans.emplace_back(span.first_query, span.queries, span.slots);
            return spans;
          },
          "Each is (first_query, queries, slots).")
      .def_ro("positions", &MicroBatch::positions, "The targets' distinct positions.")
      .def_ro("samples", &MicroBatch::samples)
      .def_prop_ro("target_positions", &target_column<&Target::position>)
      .def_prop_ro("target_tokens", &target_column<&Target::token>)
      .def_prop_ro("sampler_logprobs", &target_column<&Target::sampler_logprob>)
      .def_prop_ro("advantages", &target_column<&Target::advantage>)
      .def_prop_ro("target_samples", &target_column<&Target::sample>)
      .def_prop_ro("sample_lengths", &target_column<&Target::sample_length>);

  using rollout::Batch;
  nb::class_<Batch>(module, "Batch")
      .def("__init__", &make_batch, "groups"_a,
           "Each group is (prompt, samples). Each sample is (tokens, logprobs, advantage), and then for an episode its "
           "insertions, each as (before, tokens).")
      .def_ro("groups", &Batch::groups)
      .def_ro("metrics", &Batch::metrics)
      .def_prop_ro("samples", [](const Batch& self) { return run::size_of(self.groups).samples; })
      .def_prop_ro("tokens", [](const Batch& self) { return run::size_of(self.groups).tokens; })
      .def("micro_batches", &micro_batches, "rank"_a, "ranks"_a, "token_budget"_a, "with_zero_advantage"_a,
           "share_prefixes"_a, WithoutGil())
      .def("__getstate__", [](const Batch& self) { return std::tuple(run::to_words(self.groups)); })
      .def("__setstate__", [](Batch& self, const std::tuple<std::vector<std::int64_t>>& words) {
        new (&self) Batch{.groups = run::from_words(std::get<0>(words))};
      });
  nb::implicitly_convertible<nb::list, Batch>();
}

}  // namespace

void bind_learner(nb::module_& module) {
  bind_batches(module);
  const nb::exception<run::NotFinite> not_finite(module, "NotFinite", module.attr("Error"));
  module.def("learning_rate_at", &run::learning_rate_at, "options"_a, "steps"_a);
  nb::class_<run::OverflowGuard>(module, "OverflowGuard")
      .def(nb::init<run::OptimizerOptions, double>(), "options"_a, "limit"_a)
      .def("check", &run::OverflowGuard::check, "steps"_a, "grad_norm"_a, "largest_weight"_a);
  nb::class_<run::WeightWriter>(module, "WeightWriter", "Valid only during the update that it is given to.")
      .def(
          "write",
          [](run::WeightWriter& self, std::size_t tensor, const Array<std::uint8_t>& values) {
            self.write(tensor, 0, bytes_of(values));
          },
          "tensor"_a, "values"_a.noconvert(), WithoutGil())
      .def(
          "write_at",
          [](run::WeightWriter& self, std::size_t tensor, const Array<std::int64_t>& positions,
             const Array<std::uint8_t>& values) {
            self.write_at(tensor, {positions.data(), positions.size()}, bytes_of(values));
          },
          "tensor"_a, "positions"_a.noconvert(), "values"_a.noconvert(), WithoutGil());
  nb::class_<run::Learner, PythonLearner>(module, "Learner", "A subclass has the methods of run/learner.h.")
      .def(nb::init<>());
}

}  // namespace noria::bindings
