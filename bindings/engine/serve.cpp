#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../buckets.h"
#include "areas.h"
#include "noria/base/error.h"
#include "noria/serve/native_runner.h"
#include "noria/serve/replica.h"
#include "python_runner.h"

namespace noria::bindings {
namespace {

using namespace nb::literals;
using serve::Options;
using serve::TextCodec;

// Whatever the template raises, the messages are the cause.
TextCodec blaming_the_request(TextCodec text) {
  if (!text.encode_chat) return text;
  text.encode_chat = [encode = text.encode_chat](const std::string& body) {
    try {
      return encode(body);
    } catch (const nb::python_error& error) {
      const nb::gil_scoped_acquire acquire;
      throw BadInput("{}", nb::str(error.value()).c_str());
    }
  };
  return text;
}

// The replica's threads take the GIL for the tokenizer and a Python runner, so it must not be held while they are
// joined.
struct RunningReplica {
  RunningReplica(const std::filesystem::path& folder, const Options& options, const TextCodec& text,
                 std::shared_ptr<Bucket> bucket, nb::handle runner)
      : replica(std::make_unique<serve::Replica>(
            runner.is_none() ? serve::make_native_runner(folder, options) : make_python_runner(runner, options), folder,
            options, blaming_the_request(text),
            bucket || options.bucket.empty() ? std::move(bucket) : open_in_python(options.bucket))),
        url(replica->url()) {}
  RunningReplica(const RunningReplica&) = delete;
  RunningReplica& operator=(const RunningReplica&) = delete;
  ~RunningReplica() { close(); }

  void close() {
    std::unique_ptr<serve::Replica> closing = std::move(replica);
    const nb::gil_scoped_release release;
    closing.reset();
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
      .def_rw("encode_chat", &TextCodec::encode_chat)
      .def_rw("decode_calls", &TextCodec::decode_calls)
      .def_rw("read_calls", &TextCodec::read_calls)
      .def_rw("eos_tokens", &TextCodec::eos_tokens);

  nb::class_<RunningReplica>(module, "Replica")
      .def(nb::init<const std::filesystem::path&, const Options&, const TextCodec&, std::shared_ptr<Bucket>,
                    nb::handle>(),
           "folder"_a, "options"_a, "text"_a, "bucket"_a.none() = nb::none(), "runner"_a.none() = nb::none(),
           WithoutGil(), "Without a `runner`, it is the built-in engine.")
      .def_ro("url", &RunningReplica::url)
      .def("close", &RunningReplica::close);
}

}  // namespace noria::bindings
