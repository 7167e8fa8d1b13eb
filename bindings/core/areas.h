#pragma once

#include "../common.h"

namespace noria::bindings {

void bind_engine_options(nb::module_& module);
void bind_base(nb::module_& module);
void bind_metrics(nb::module_& module);
void bind_router(nb::module_& module);
void bind_rollout(nb::module_& module);
void bind_store(nb::module_& module);
void bind_python_call(nb::module_& module);
void bind_python_bucket(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_sync(nb::module_& module);
void bind_shards(nb::module_& module);
void bind_following(nb::module_& module);
void bind_adapters(nb::module_& module);
void bind_resume(nb::module_& module);
void bind_learner(nb::module_& module);
void bind_learner_shards(nb::module_& module);
void bind_run(nb::module_& module);

}  // namespace noria::bindings
