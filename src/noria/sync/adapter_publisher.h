#pragma once

#include <memory>
#include <string>

#include "noria/base/types.h"
#include "noria/store/bucket.h"
#include "noria/sync/publisher_options.h"
#include "noria/weights/checkpoint.h"

namespace noria {

// Publishes LoRA adapters from a background thread. Call it from one thread at a time.
// A failure in the background is thrown by the next call to publish() or flush(), and by every call after it.
class AdapterPublisher {
 public:
  // Claims the bucket and publishes version 0, the base model. Throws BadInput if the bucket holds another run.
  AdapterPublisher(const std::shared_ptr<Bucket>& bucket, const PublisherOptions& options);
  // Breaks off an upload to the network and drops a waiting version, so call flush() first.
  ~AdapterPublisher();

  // Takes the files of a PEFT folder and returns at once, with the name that replicas will serve them under.
  // Versions must rise. One that still waits for the bucket when the next arrives is never published.
  std::string publish(Version version, Files files);
  // Waits until the last version handed over is in the bucket and has been read back.
  void flush();
  // The newest version in the bucket.
  Version published() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria
