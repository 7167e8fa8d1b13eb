#pragma once

#include <nanobind/nanobind.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <string_view>

namespace noria::bindings {

// Runs calls of Python's C API that may wait for the GIL. Before 3.14, Python ends a thread that does so at shutdown by
// unwinding its stack, which aborts the process at the first noexcept frame. This parks the thread, as 3.14 does.
template <class Calls>
void park_at_shutdown(const Calls& calls) {
  try {
    calls();
  } catch (...) {
    while (true) ::pause();
  }
}

// Lets go of the GIL while it lives, if this thread has it.
class GilReleased {
 public:
  GilReleased() {
    const PyThreadState* const own = PyGILState_GetThisThreadState();
    if (own != nullptr && own == _PyThreadState_UncheckedGet()) state_ = PyEval_SaveThread();
  }
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() {
    if (state_ != nullptr) park_at_shutdown([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = nullptr;
};

// The name of the threads on which the core calls Python.
inline constexpr const char* kCallThread = "noria-call";

// The garbage collector may run a destructor on such a thread, which then must not wait for a bucket: it may be the one
// that the bucket is waiting for.
inline bool is_call_thread() {
  std::array<char, 16> name{};
  return pthread_getname_np(pthread_self(), name.data(), name.size()) == 0 &&
         std::string_view(name.data()) == kCallThread;
}

// For a bound class whose destructor waits for threads that may be in a bucket written in Python, and does not stop
// them. Call it once the class is bound. Members that hold Python objects must then take the GIL to let go of them.
template <class T>
void destroy_without_gil() {
  auto* const type = reinterpret_cast<PyTypeObject*>(nanobind::type<T>().ptr());
  static const destructor free_instance = type->tp_dealloc;
  static const auto destroy = [](void* instance) {
    auto* const self = static_cast<PyObject*>(instance);
    if (const auto [ready, owned] = nanobind::inst_state(self); ready && owned) {
      T* const object = nanobind::inst_ptr<T>(self);
      nanobind::inst_set_state(self, false, false);
      const GilReleased released;
      object->~T();
    }
    free_instance(self);
    return 0;
  };
  type->tp_dealloc = [](PyObject* self) {
    if (PyObject_IS_GC(self) != 0) PyObject_GC_UnTrack(self);
    if (is_call_thread()) {
      Py_AddPendingCall(destroy, self);
    } else {
      destroy(self);
    }
  };
}

}  // namespace noria::bindings
