#include "areas.h"

NB_MODULE(_engine, module) {
  module.doc() = "The half of Noria that needs torch. Import it through noria.engine.";
  // For its exception types and the rollout's classes.
  nanobind::module_::import_("noria._core");
  noria::bindings::bind_model(module);
  noria::bindings::bind_train(module);
  noria::bindings::bind_serve(module);
}
