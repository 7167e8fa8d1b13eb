#pragma once

#include <memory>
#include <string>
#include <vector>

#include "noria/model/adapter.h"
#include "noria/run/learner.h"
#include "noria/train/ranks.h"
#include "noria/train/trainables.h"

namespace noria::train {

// The part of the model that is trained. The model must outlive it.
class Policy {
 public:
  virtual ~Policy() = default;

  // Null if the model's own weights are trained.
  virtual const model::Adapter* adapter() const = 0;
  virtual const Trainables& trainables() const = 0;
  // Makes the optimizer's last update visible to the forward pass. Every rank calls it.
  virtual void apply_update(run::WeightWriter* writer) = 0;
  // As Learner::weights(), on rank 0.
  virtual std::vector<MutableTensorView> weights() const { return {}; }
};

std::unique_ptr<Policy> lora_policy(const model::Model& model, model::Adapter adapter);
std::unique_ptr<Policy> full_policy(model::Model& model, Ranks& ranks);

}  // namespace noria::train
