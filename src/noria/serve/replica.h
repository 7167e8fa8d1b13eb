#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "noria/serve/options.h"
#include "noria/store/bucket.h"

namespace noria::serve {

class ModelRunner;

// A model behind vLLM's HTTP routes, following a bucket if it has one. It serves from construction to destruction.
class Replica {
 public:
  // It follows `bucket`, or else opens the one that the options name.
  // Throws BadInput or Corrupt for the model, the options or a busy port.
  Replica(const std::filesystem::path& folder, const Options& options, TextCodec text,
          std::shared_ptr<Bucket> bucket = nullptr);
  // The same around any runner of the model in that folder.
  Replica(std::unique_ptr<ModelRunner> runner, const std::filesystem::path& folder, Options options, TextCodec text,
          std::shared_ptr<Bucket> bucket = nullptr);
  ~Replica();

  std::string url() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace noria::serve
