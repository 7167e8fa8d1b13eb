#include "noria/run/learner.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>

#include "hold.h"
#include "noria/run/group_words.h"
#include "noria/run/packing.h"
#include "noria/run/shards.h"
#include "noria/run/update_rules.h"
#include "tensors.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;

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

  double sum_logprobs(std::span<const rollout::Group> groups) override {
    rollout::Batch batch{.groups = {groups.begin(), groups.end()}};
    const nb::gil_scoped_acquire gil;
    return nb::cast<double>(method("sum_logprobs")(nb::cast(std::move(batch))));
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

  run::Shards* shards() override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<run::Shards*>(method("shards")());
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
using PlainRoutes = std::vector<std::vector<std::int16_t>>;
template <class... More>
using SampleWith = std::tuple<Tokens, std::vector<float>, double, More...>;
using PlainSample =
    std::variant<SampleWith<>, SampleWith<PlainInsertions>, SampleWith<PlainInsertions, std::vector<Tokens>>,
                 SampleWith<PlainInsertions, std::vector<Tokens>, PlainRoutes>>;
using PlainGroups = std::vector<std::pair<Tokens, std::vector<PlainSample>>>;

rollout::Sample sample_from(const Tokens& tokens, const std::vector<float>& logprobs, double advantage,
                            const PlainInsertions& insertions = {}, const std::vector<Tokens>& candidates = {},
                            const PlainRoutes& routes = {}) {
  rollout::Sample sample{.tokens = tokens, .logprobs = logprobs, .advantage = advantage, .candidates = candidates};
  for (const auto& [before, inserted] : insertions) sample.insertions.push_back({before, inserted});
  for (const std::vector<std::int16_t>& row : routes) {
    if (row.size() != routes.front().size()) throw BadInput("a sample's routes differ in width");
    sample.routes.width = std::ssize(row);
    sample.routes.experts.insert(sample.routes.experts.end(), row.begin(), row.end());
  }
  return sample;
}

rollout::Sample sample_of(const PlainSample& plain) {
  const auto from_parts = [](const auto&... parts) { return sample_from(parts...); };
  return std::visit([&](const auto& parts) { return std::apply(from_parts, parts); }, plain);
}

void make_batch(rollout::Batch* self, const PlainGroups& plain) {
  std::vector<rollout::Group>& groups = (new (self) rollout::Batch)->groups;
  for (const auto& [prompt, samples] : plain) {
    groups.push_back({.prompt = prompt});
    for (const PlainSample& sample : samples) groups.back().samples.push_back(sample_of(sample));
  }
}

// Python may keep it longer than the samples, so it has its own copy of their candidates.
struct OwningMicroBatch : run::MicroBatch {
  explicit OwningMicroBatch(run::MicroBatch packed) : run::MicroBatch(std::move(packed)) {
    for (run::Target& target : targets) {
      const std::span<const Token> set = std::exchange(target.candidates, {});
      candidates.insert(candidates.end(), set.begin(), set.end());
      candidate_counts.push_back(std::ssize(set));
    }
  }

  Tokens candidates;
  std::vector<std::int64_t> candidate_counts;
};

std::vector<OwningMicroBatch> micro_batches(const rollout::Batch& batch, int rank, int ranks, std::int64_t token_budget,
                                            bool with_zero_advantage, bool share_prefixes) {
  run::Forest share = run::share_of(run::sort_samples(batch.groups, with_zero_advantage), rank, ranks, {});
  std::vector<run::MicroBatch> packed = run::pack(share, token_budget, share_prefixes);
  return {std::make_move_iterator(packed.begin()), std::make_move_iterator(packed.end())};
}

template <auto Member>
auto target_column(const OwningMicroBatch& batch) {
  std::vector<std::remove_cvref_t<decltype(run::Target{}.*Member)>> values;
  values.reserve(batch.targets.size());
  for (const run::Target& target : batch.targets) values.push_back(target.*Member);
  return values;
}

void bind_batches(nb::module_& module) {
  using MicroBatch = OwningMicroBatch;
  using run::Target;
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
      .def_prop_ro("sample_lengths", &target_column<&Target::sample_length>)
      .def_ro("candidate_counts", &MicroBatch::candidate_counts)
      .def_prop_ro(
          "candidates",
          [](const MicroBatch& self) { return to_array({self.candidates.begin(), self.candidates.end()}); },
          nb::rv_policy::automatic, "Those of all the targets, end to end.");

  using rollout::Batch;
  nb::class_<Batch>(module, "Batch")
      .def("__init__", &make_batch, "groups"_a,
           "Each group is (prompt, samples). Each sample is (tokens, logprobs, advantage), and then as far as it "
           "has them: its insertions, each as (before, tokens), each token's candidates, and the route of each token "
           "read.")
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
