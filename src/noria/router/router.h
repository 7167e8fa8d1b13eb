#pragma once

#include <memory>
#include <string>

#include "noria/router/options.h"

namespace noria::router {

// Makes several replicas look like one vLLM server. It serves on a thread of its own until stop() or destruction.
class Router {
 public:
  // Throws BadInput for bad options or a busy port. The replicas need not be up yet.
  explicit Router(Options options);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router();

  const std::string& url() const { return url_; }

  // Frees the port and cancels the open requests.
  void stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
  std::string url_;
};

}  // namespace noria::router
