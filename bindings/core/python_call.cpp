#include "python_call.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>

namespace noria::bindings {
namespace {

// A new thread that asks for the GIL once the interpreter is being taken apart would crash.
std::atomic<bool> python_is_exiting = false;
std::atomic<int> threads_entering = 0;

// With the GIL, after every atexit callback, some of which may still use a bucket.
void stop_entering_python(void* logger) noexcept {
  python_is_exiting = true;
  // The threads of objects that are never destroyed go on, and would log their failed calls.
  static_cast<spdlog::logger*>(logger)->set_level(spdlog::level::off);
  const GilReleased released;
  while (threads_entering > 0) std::this_thread::yield();
}

}  // namespace

// Each direction holds one piece. Nobody waits for the GIL while holding the mutex.
struct PythonCall::Channel {
  static constexpr std::size_t kPieceBytes = std::size_t{1} << 20;
  static constexpr Seconds kShutdownCheck{0.1};

  Channel(nb::handle callee, std::vector<std::string> request) : callee(callee), request(std::move(request)) {}

  // On the caller's side: waits until `ready`, and then runs `change`.
  template <class Ready, class Change>
  auto in_caller(const std::stop_token& stop, const Ready& ready, const Change& change) {
    const GilReleased released;
    std::unique_lock lock(mutex);
    for (bool is_ready = false; !is_ready;) {
      if (python_is_exiting) throw Error("a request to the bucket was called off, since Python is exiting");
      is_ready = changed.wait_for(lock, stop, kShutdownCheck, [&] { return done || ready(); });
      if (stop.stop_requested()) throw Error("a request to the bucket was called off");
    }
    changed.notify_all();
    return change();
  }

  // The same on Python's side.
  template <class Ready, class Change>
  auto in_callee(const Ready& ready, const Change& change) {
    const GilReleased released;
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return abandoned || ready(); });
    if (abandoned) throw Error("the request was called off");
    changed.notify_all();
    return change();
  }

  nb::bytes read() {
    const std::string piece =
        in_callee([&] { return !to_python.empty() || all_sent; }, [&] { return std::exchange(to_python, {}); });
    return nb::bytes(piece.data(), piece.size());
  }

  void write(const nb::bytes& piece) {
    const std::string_view content(piece.c_str(), piece.size());
    in_callee([&] { return from_python.empty(); }, [&] { from_python = content; });
  }

  void fail(const std::string& kind, const std::string& problem, double retry_after_s) {
    const std::lock_guard lock(mutex);
    if (kind == "Retryable") {
      failure = std::make_exception_ptr(RetryAfter(problem, Seconds(retry_after_s)));
    } else if (kind == "NotFound") {
      failure = std::make_exception_ptr(NotFound("{}", problem));
    } else if (kind == "BadInput") {
      failure = std::make_exception_ptr(BadInput("{}", problem));
    } else if (kind == "Corrupt") {
      failure = std::make_exception_ptr(Corrupt("{}", problem));
    } else {
      failure = std::make_exception_ptr(Error("{}", problem));
    }
  }

  // With the GIL: a new reference to the callee, which is alive only while the caller waits.
  PyObject* claim_callee() {
    const std::lock_guard lock(mutex);
    return abandoned ? nullptr : Py_NewRef(callee.ptr());
  }

  void raise(bool& flag) {
    const std::lock_guard lock(mutex);
    flag = true;
    changed.notify_all();
  }

  // No C++ object owns a reference here, since any Python code may be where the thread is parked.
  static void run(const std::shared_ptr<Channel>& self) {
    pthread_setname_np(pthread_self(), kCallThread);
    ++threads_entering;
    const std::optional<PyGILState_STATE> state = python_is_exiting ? std::nullopt : std::optional(PyGILState_Ensure());
    --threads_entering;
    if (!state) return;
    if (PyObject* const callee = self->claim_callee()) {
      PyObject* const call = nb::cast(self).release().ptr();
      park_at_shutdown([&] {
        PyObject* const result = PyObject_CallMethod(callee, "_serve", "O", call);
        if (result == nullptr) {
          PyErr_WriteUnraisable(callee);
          self->fail("Error", "a bucket in Python must derive from noria.Bucket", 0);
        }
        Py_XDECREF(result);
        Py_DECREF(call);
        Py_DECREF(callee);
      });
    }
    self->raise(self->done);
    park_at_shutdown([&] { PyGILState_Release(*state); });
  }

  const nb::handle callee;
  const std::vector<std::string> request;
  std::mutex mutex;
  std::condition_variable_any changed;
  std::string to_python;
  std::string from_python;
  bool all_sent = false;
  bool done = false;
  bool abandoned = false;
  std::exception_ptr failure;
};

PythonCall::PythonCall(nb::handle callee, std::vector<std::string> request, std::stop_token stop)
    : channel_(std::make_shared<Channel>(callee, std::move(request))), stop_(std::move(stop)) {
  if (!stop_.stop_requested()) std::thread(&Channel::run, channel_).detach();
}

PythonCall::~PythonCall() { channel_->raise(channel_->abandoned); }

void PythonCall::send(Bytes bytes) {
  Channel& channel = *channel_;
  while (!bytes.empty()) {
    const Bytes piece = slice(bytes, 0, Channel::kPieceBytes);
    bytes = bytes.subspan(piece.size());
    channel.in_caller(
        stop_, [&] { return channel.to_python.empty(); },
        [&] {
          if (!channel.done) channel.to_python = text_of(piece);
        });
  }
}

std::optional<std::string> PythonCall::receive() {
  Channel& channel = *channel_;
  channel.raise(channel.all_sent);
  return channel.in_caller(
      stop_, [&] { return !channel.from_python.empty(); },
      [&]() -> std::optional<std::string> {
        if (!channel.from_python.empty()) return std::exchange(channel.from_python, {});
        if (channel.failure) std::rethrow_exception(channel.failure);
        return std::nullopt;
      });
}

std::vector<std::string> PythonCall::receive_fields() {
  std::stringstream answer;
  while (const std::optional<std::string> piece = receive()) answer << *piece;
  std::vector<std::string> fields;
  for (std::string field; std::getline(answer, field, '\0');) fields.push_back(field);
  return fields;
}

void bind_python_call(nb::module_& module) {
  using namespace nb::literals;
  using Channel = PythonCall::Channel;
  nb::class_<Channel>(module, "Call", "A call from the core. Its streams raise Error once the core has abandoned it.")
      .def_ro("request", &Channel::request)
      .def("read", &Channel::read, "The next piece of what the core sends, or nothing at its end.")
      .def("write", &Channel::write, "piece"_a)
      .def("fail", &Channel::fail, "kind"_a, "problem"_a, "retry_after_s"_a);
  // Never freed, since threads may outlive the statics.
  static const auto* const logger = new std::shared_ptr(spdlog::default_logger());
  // atexit lets go of its callbacks' arguments once it has run them all.
  nb::module_::import_("atexit").attr("register")(nb::builtins()["id"],
                                                  nb::capsule(logger->get(), &stop_entering_python));
  module.def("is_call_thread", &is_call_thread);
}

}  // namespace noria::bindings
