#include "areas.h"

NB_MODULE(_core, module) {
  module.doc() = "The half of Noria that needs no torch.";
  // Python does not free everything at exit: numpy keeps each array that was shared by DLPack, as those of a publisher
  // are, and a daemon thread keeps its script's globals. nanobind would report both as leaks.
  nanobind::set_leak_warnings(false);
  noria::bindings::bind_engine_options(module);
  noria::bindings::bind_base(module);
  noria::bindings::bind_metrics(module);
  noria::bindings::bind_router(module);
  noria::bindings::bind_rollout(module);
  noria::bindings::bind_store(module);
  noria::bindings::bind_python_call(module);
  noria::bindings::bind_python_bucket(module);
  noria::bindings::bind_weights(module);
  noria::bindings::bind_sync(module);
  noria::bindings::bind_shards(module);
  noria::bindings::bind_following(module);
  noria::bindings::bind_adapters(module);
  noria::bindings::bind_resume(module);
  noria::bindings::bind_learner(module);
  noria::bindings::bind_learner_shards(module);
  noria::bindings::bind_run(module);
}
