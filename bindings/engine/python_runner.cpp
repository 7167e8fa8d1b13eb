#include "python_runner.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "noria/base/error.h"
#include "noria/serve/batch_sampler.h"

namespace noria::bindings {
namespace {

// A reference that a thread without the GIL may drop.
class AnyThreadObject {
 public:
  explicit AnyThreadObject(nb::handle object) {
    const nb::gil_scoped_acquire acquire;
    object_ = nb::borrow(object);
  }
  AnyThreadObject(const AnyThreadObject&) = delete;
  AnyThreadObject& operator=(const AnyThreadObject&) = delete;
  ~AnyThreadObject() {
    const nb::gil_scoped_acquire acquire;
    object_.reset();
  }

  nb::handle get() const { return object_; }

 private:
  nb::object object_;
};

struct PythonAdapter : serve::LoadedAdapter {
  explicit PythonAdapter(nb::handle loaded) : object(loaded) {
    rank = nb::cast<std::int64_t>(loaded.attr("rank"));
    shares_prefixes = nb::cast<bool>(loaded.attr("shares_prefixes"));
  }

  AnyThreadObject object;
};

// A Python exception's own text is a whole traceback, and a reply has room for its message.
template <class Call>
auto with_gil(const Call& call) {
  const nb::gil_scoped_acquire acquire;
  try {
    return call();
  } catch (const nb::python_error& error) {
    const std::string message = nb::str(error.value()).c_str();
    const nb::module_ core = nb::module_::import_("noria._core");
    if (error.matches(core.attr("BadInput"))) throw BadInput("{}", message);
    if (error.matches(core.attr("Corrupt"))) throw Corrupt("{}", message);
    throw Error("{}: {}", nb::type_name(error.type()).c_str(), message);
  }
}

nb::list copies_of(const std::vector<serve::SlotCopy>& copies) {
  nb::list all;
  for (const auto& [from, to, count] : copies) all.append(nb::make_tuple(from, to, count));
  return all;
}

class PythonRunner : public serve::ModelRunner {
 public:
  PythonRunner(nb::handle runner, const serve::Options& options) : runner_(runner) {
    with_gil([&] {
      card_ = {.engine = nb::cast<std::string>(runner.attr("engine")),
               .dtype = nb::cast<std::string>(runner.attr("dtype")),
               .quantization = nb::cast<std::optional<std::string>>(runner.attr("quantization")),
               .vocab_size = nb::cast<std::int64_t>(runner.attr("vocab_size")),
               .eos_tokens = nb::cast<Tokens>(runner.attr("eos_tokens"))};
      const nb::object sizes = runner.attr("footprint")();
      const auto size = [&](const char* name) { return nb::cast<std::int64_t>(sizes[name]); };
      const serve::Footprint footprint{size("max_positions"), size("weight_bytes"),   size("slot_bytes"),
                                       size("token_bytes"),   size("sequence_bytes"), size("rank_bytes"),
                                       size("state_bytes")};
      capacity_ = serve::plan_capacity(options, footprint, c10::Device(nb::cast<std::string>(runner.attr("device"))));
      capacity_.shares_prefixes = nb::cast<bool>(runner.attr("shares_prefixes"));
      runner.attr("allocate")(capacity_.blocks * serve::kBlockTokens,
                              capacity_.snapshots ? capacity_.max_sequences + *capacity_.snapshots : 0,
                              capacity_.max_step_tokens);
    });
  }

  serve::ModelCard card() const override { return card_; }
  const serve::Capacity& capacity() const override { return capacity_; }

  std::shared_ptr<const serve::LoadedAdapter> load_adapter(const Files& files) override {
    return with_gil([&] {
      const nb::dict contents;
      for (const auto& [name, content] : files) contents[name.c_str()] = nb::bytes(content.data(), content.size());
      return std::make_shared<const PythonAdapter>(runner_.get().attr("load_adapter")(contents));
    });
  }

  void run(const serve::Plan& plan, std::span<const serve::LoadedAdapter* const> adapters) override {
    std::int64_t rows = 0;
    for (const serve::Plan::Entry& entry : plan.entries) rows += entry.outputs();
    logits_.resize(rows * card_.vocab_size);
    with_gil([&] {
      nb::list spans;
      for (std::size_t i = 0; i < plan.entries.size(); ++i) {
        const AttentionSpan& span = plan.layout.spans[i];
        const auto first = plan.layout.tokens.begin() + span.first_query;
        const auto* adapter = static_cast<const PythonAdapter*>(adapters[i]);
        const serve::Plan::State state = plan.states.empty() ? serve::Plan::State{0} : plan.states[i];
        spans.append(nb::make_tuple(Tokens(first, first + span.queries), span.slots, plan.entries[i].outputs(),
                                    adapter != nullptr ? adapter->object.get() : nb::handle(Py_None), state.cell,
                                    state.snapshot));
      }
      const auto logits = nb::cast<nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>>(
          runner_.get().attr("run")(spans, copies_of(plan.copies), copies_of(plan.state_copies)));
      if (logits.size() != logits_.size()) throw Error("the runner gave {} logits for {} rows", logits.size(), rows);
      std::copy_n(logits.data(), logits.size(), logits_.data());
    });
  }

  bool is_asynchronous() const override { return false; }

  std::vector<std::optional<serve::Sampled>> sample(std::span<const serve::SampleRequest> requests,
                                                    std::span<const std::int64_t> rows) override {
    const std::int64_t width = card_.vocab_size;
    if (std::ssize(rows) * width == std::ssize(logits_)) return serve::sample_rows(logits_, requests);
    std::vector<float> copies(rows.size() * width);
    for (auto to = copies.begin(); const std::int64_t row : rows) to = std::copy_n(&logits_[row * width], width, to);
    return serve::sample_rows(copies, requests);
  }

  std::vector<MutableTensorView> stored_weights() override {
    using Content = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
    with_gil([&] {
      for (const nb::handle tensor : runner_.get().attr("stored_weights")()) {
        const auto [name, dtype, shape, object] =
            nb::cast<std::tuple<std::string, std::string, Shape, nb::object>>(tensor);
        const auto content = nb::cast<Content>(object, /*convert=*/false);
        views_.push_back({{name, parse_dtype(dtype).value(), shape},
                          std::as_writable_bytes(std::span(content.data(), content.size()))});
      }
    });
    return views_;
  }

  void take_changes(const Patch& patch) override {
    std::vector<std::string> changed;
    for (const MutableTensorView& view : views_) {
      if (const auto positions = patch.positions(view); !positions || !positions->empty()) changed.push_back(view.name);
    }
    with_gil([&] { runner_.get().attr("take_changes")(changed); });
  }

 private:
  AnyThreadObject runner_;
  serve::ModelCard card_;
  serve::Capacity capacity_;
  std::vector<float> logits_;
  // The Python object owns their memory.
  std::vector<MutableTensorView> views_;
};

}  // namespace

std::unique_ptr<serve::ModelRunner> make_python_runner(nb::handle runner, const serve::Options& options) {
  return std::make_unique<PythonRunner>(runner, options);
}

}  // namespace noria::bindings
