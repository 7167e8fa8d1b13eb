#include "noria/rollout/rollout.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "noria/base/candidates.h"
#include "options.h"

namespace noria::bindings {
namespace {

using namespace rollout;

void bind_data(nb::module_& module) {
  nb::class_<Insertion>(module, "Insertion")
      .def_ro("before", &Insertion::before)
      .def_ro("tokens", &Insertion::tokens)
      .def_ro("dropped", &Insertion::dropped);
  nb::class_<UnscoredGroup>(module, "UnscoredGroup")
      .def_ro("id", &UnscoredGroup::id)
      .def_ro("prompt_id", &UnscoredGroup::prompt_id)
      .def_ro("completions", &UnscoredGroup::completions)
      .def_ro("logprobs", &UnscoredGroup::logprobs)
      .def_ro("prompt", &UnscoredGroup::prompt)
      .def_ro("insertions", &UnscoredGroup::insertions)
      .def_ro("indices", &UnscoredGroup::indices);
  nb::class_<Ask>(module, "Ask", "A request for one answer of the model's. Its stops are added to the run's.")
      .def(nb::init<Tokens, int, std::vector<std::string>, Tokens>(), nb::arg("context"), nb::arg("max_tokens"),
           nb::arg("stop") = std::vector<std::string>(), nb::arg("stop_token_ids") = Tokens())
      .def_ro("context", &Ask::context)
      .def_ro("max_tokens", &Ask::max_tokens)
      .def_ro("stop", &Ask::stop)
      .def_ro("stop_token_ids", &Ask::stop_token_ids);
  nb::class_<Answer>(module, "Answer")
      .def(nb::init<Tokens, std::vector<float>, bool>(), nb::arg("tokens"), nb::arg("logprobs"), nb::arg("truncated"))
      .def_ro("tokens", &Answer::tokens)
      .def_ro("logprobs", &Answer::logprobs)
      .def_ro("truncated", &Answer::truncated);
  nb::enum_<Turn::Kind>(module, "TurnKind")
      .value("BEGIN", Turn::Kind::kBegin)
      .value("SAMPLED", Turn::Kind::kSampled)
      .value("ABANDONED", Turn::Kind::kAbandoned);
  nb::class_<Turn>(module, "Turn")
      .def_ro("kind", &Turn::kind)
      .def_ro("group", &Turn::group)
      .def_ro("index", &Turn::index)
      .def_ro("prompt_id", &Turn::prompt_id)
      .def_ro("call", &Turn::call)
      .def_ro("answer", &Turn::answer);
  nb::class_<Sample>(module, "Sample")
      .def_ro("tokens", &Sample::tokens)
      .def_ro("logprobs", &Sample::logprobs)
      .def_ro("versions", &Sample::versions)
      .def_ro("reward", &Sample::reward)
      .def_ro("advantage", &Sample::advantage)
      .def_ro("truncated", &Sample::truncated)
      .def_ro("candidates", &Sample::candidates)
      .def_prop_ro("routes", [](const Sample& self) { return self.routes.experts; });
  nb::class_<Group>(module, "Group")
      .def_ro("prompt_id", &Group::prompt_id)
      .def_ro("prompt", &Group::prompt)
      .def_ro("samples", &Group::samples);
  nb::class_<Ledger>(module, "Ledger", "Where every token received for training went.")
      .def_rw("generated", &Ledger::generated)
      .def_rw("trained", &Ledger::trained)
      .def_rw("stale", &Ledger::stale)
      .def_rw("no_signal", &Ledger::no_signal)
      .def_rw("failed", &Ledger::failed)
      .def_rw("pending", &Ledger::pending)
      .def(
          "read", [](Ledger& self, const metrics::Record& record) { self = Ledger::of(record); }, nb::arg("record"),
          "Takes its figures from a step's metrics.");
}

void raise_on_signal() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

void bind_rollout(nb::module_& module) {
  bind_data(module);
  module.attr("MAX_CANDIDATES") = kMaxCandidates;
  bind_described<Options>(module, "RolloutOptions")
      .def("validate", &Options::validate, "Raises BadInput naming the setting. The URL is not needed yet.");
  const nb::class_<BatchSource> source(module, "BatchSource");
  nb::class_<Rollout, BatchSource>(module, "Rollout",
                                   "Turns prompts into scored batches. After a failure its calls raise the cause.")
      .def(nb::init<Options>(), nb::arg("options"))
      .def("prompts_wanted", &Rollout::prompts_wanted, WithoutGil(), "How many prompts add_prompt accepts now.")
      .def(
          "add_prompt", [](Rollout& self, std::int64_t id, Tokens tokens) { self.add_prompt({id, std::move(tokens)}); },
          nb::arg("id"), nb::arg("tokens"), WithoutGil(), "The id seeds the sampling, so each epoch needs new ones.")
      .def("take_turns", &Rollout::take_turns, nb::arg("timeout"), WithoutGil())
      .def("continue_episode", &Rollout::continue_episode, nb::arg("group"), nb::arg("index"), nb::arg("call"),
           nb::arg("ask"), WithoutGil())
      .def("end_episode", &Rollout::end_episode, nb::arg("group"), nb::arg("index"), nb::arg("failure").none(),
           WithoutGil())
      .def("take_unscored", &Rollout::take_unscored, nb::arg("timeout"), WithoutGil(),
           "None if the time ran out or the rollout is stopped. A prompt id may come again.")
      .def(
          "score",
          [](Rollout& self, GroupId group, std::vector<double> rewards, decltype(Scores::by_function) by_function,
             decltype(Scores::metrics) metrics, decltype(Scores::token_advantages) token_advantages) {
            self.score(group,
                       {std::move(rewards), std::move(by_function), std::move(metrics), std::move(token_advantages)});
          },
          nb::arg("group"), nb::arg("rewards"), nb::arg("by_function"),
          nb::arg("metrics") = decltype(Scores::metrics)(),
          nb::arg("token_advantages") = decltype(Scores::token_advantages)(), WithoutGil(),
          "One reward for each completion, NaN if unscored. by_function is only for the metrics.")
      .def("fail_scoring", &Rollout::fail_scoring, nb::arg("group"), WithoutGil(), "Leaves the group out.")
      .def(
          "next_batch", [](Rollout& self, Seconds timeout) { return self.next_batch(timeout); }, nb::arg("timeout"),
          WithoutGil(), "None after max_steps, after stop, or if the time ran out.")
      .def("set_version", &Rollout::set_version, nb::arg("version"), WithoutGil())
      .def(
          "generate",
          [](Rollout& self, std::vector<Ask> asks, Version version, double temperature, std::size_t turn) {
            return self.generate(std::move(asks), version, temperature, raise_on_signal, turn);
          },
          nb::arg("asks"), nb::arg("version"), nb::arg("temperature"), nb::arg("turn") = 0, WithoutGil(),
          "One answer to each ask from exactly this version, outside the ledger. Ctrl-C interrupts it.")
      .def("ledger", &Rollout::ledger, WithoutGil())
      .def("fail", &Rollout::fail, nb::arg("reason"), WithoutGil(), "Makes every waiter raise the reason.")
      .def("stop", &Rollout::stop, WithoutGil(), "Wakes every waiter and cancels the open requests.")
      .def("stopped", &Rollout::stopped, WithoutGil());
}

}  // namespace noria::bindings
