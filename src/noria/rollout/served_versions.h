#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "noria/net/model_list.h"
#include "noria/rollout/completion.h"

namespace noria::rollout {

// Which versions the server offers and under what names, from its answers to /v1/models.
//
// A version is offered once every replica has it, or `grace` after the first did. Otherwise the burst of requests
// that follows a sync would all go to the replica that loaded it first.
class ServedVersions {
 public:
  explicit ServedVersions(Seconds grace) : grace_(grace) {}

  void update(const std::vector<net::ListedModel>& models, Seconds now);
  void unreachable(std::string cause);

  // The newest offered version up to the trainer's. It never goes back: after a server has lost a version there is
  // nothing until it catches up.
  std::optional<Target> newest(Version trainer, Seconds now);
  std::optional<Target> exactly(Version version, Seconds now) const;
  // Whether the server has gone past this version and does not list it.
  bool passed(Version version) const;

  // For error messages.
  std::string describe() const;

 private:
  struct Entry {
    std::string model;
    Seconds offered_from;
    bool listed;  // If not, the model has since moved to a later version, which satisfies a request for this one.
  };

  Seconds grace_;
  std::map<Version, Entry> entries_;
  Version floor_ = 0;
  std::string failure_ = "the server has not answered yet";
};

}  // namespace noria::rollout
