#include "areas.h"

NB_MODULE(_core, module) {
  module.doc() = "The half of Noria that needs no torch.";
  noria::bindings::bind_engine_options(module);
  noria::bindings::bind_base(module);
  noria::bindings::bind_metrics(module);
  noria::bindings::bind_router(module);
  noria::bindings::bind_rollout(module);
  noria::bindings::bind_store(module);
  noria::bindings::bind_weights(module);
  noria::bindings::bind_sync(module);
  noria::bindings::bind_following(module);
  noria::bindings::bind_adapters(module);
  noria::bindings::bind_resume(module);
  noria::bindings::bind_learner(module);
  noria::bindings::bind_run(module);
}
