#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace noria {

// A failure that the caller can only report. The subclasses say what else a caller can do.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// The user's argument, setting or file is wrong or unsupported. Only a changed input helps.
class BadInput : public Error {
 public:
  using Error::Error;
};

// The named thing does not exist, or not yet.
class NotFound : public Error {
 public:
  using Error::Error;
};

// Stored bytes are cut, altered or inconsistent. Fetching them again may help.
class Corrupt : public Error {
 public:
  using Error::Error;
};

// A passing fault of the network or of a peer. The same call may succeed later.
class Retryable : public Error {
 public:
  using Error::Error;
};

}  // namespace noria
