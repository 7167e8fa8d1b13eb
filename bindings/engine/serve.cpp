#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.h"
#include "noria/serve/replica.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using serve::Options;
using serve::TextCodec;

// The replica's threads take the GIL for the tokenizer, so it must not be held while they are joined.
struct RunningReplica {
  RunningReplica(const std::filesystem::path& folder, const Options& options, const TextCodec& text)
      : replica(std::make_unique<serve::Replica>(folder, options, text)), url(replica->url()) {}
  RunningReplica(const RunningReplica&) = delete;
  RunningReplica& operator=(const RunningReplica&) = delete;
  ~RunningReplica() { close(); }

  void close() {
    const nb::gil_scoped_release release;
    replica.reset();
  }

  std::unique_ptr<serve::Replica> replica;
  std::string url;
};

}  // namespace

void bind_serve(nb::module_& module) {
  nb::class_<TextCodec>(module, "TextCodec")
      .def(nb::init<>())
      .def_rw("encode", &TextCodec::encode)
      .def_rw("decode", &TextCodec::decode)
      .def_rw("eos_tokens", &TextCodec::eos_tokens);

  nb::class_<RunningReplica>(module, "Replica")
      .def(nb::init<const std::filesystem::path&, const Options&, const TextCodec&>(), "folder"_a, "options"_a,
           "text"_a, nb::call_guard<nb::gil_scoped_release>())
      .def_ro("url", &RunningReplica::url)
      .def("close", &RunningReplica::close);
}

}  // namespace noria::bindings
