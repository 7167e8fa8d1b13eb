#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "areas.h"
#include "noria/base/bytes.h"
#include "noria/base/error.h"
#include "noria/base/time.h"

namespace noria::bindings {

// A passing fault, after which the service has asked for a pause.
class RetryAfter : public Retryable {
 public:
  RetryAfter(const std::string& problem, Seconds asked) : Retryable("{}", problem), asked(asked) {}
  Seconds asked;
};

// A call of a Python object's `_serve` (noria.store.calls) from any thread, with a stream of bytes each way.
//
// Python runs on a thread that nobody joins, and the caller never takes the GIL. So a stop frees the caller at once,
// even if the call hangs or whoever stops it holds the GIL. So does the interpreter's shutdown. Both throw Error.
class PythonCall {
 public:
  struct Channel;

  // `callee` must outlive this object.
  PythonCall(nb::handle callee, std::vector<std::string> request, std::stop_token stop);
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;
  // Abandons the call, whose streams then raise in Python.
  ~PythonCall();

  // What Python no longer reads is dropped.
  void send(Bytes bytes);
  // Ends what is sent. Returns the next piece of the answer, or nothing at its end, or throws the call's failure.
  std::optional<std::string> receive();
  // The whole answer, which is strings that each end with a zero byte.
  std::vector<std::string> receive_fields();

 private:
  const std::shared_ptr<Channel> channel_;
  const std::stop_token stop_;
};

}  // namespace noria::bindings
